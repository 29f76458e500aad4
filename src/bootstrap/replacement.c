/* What a process knows of how it was started, and what it tells `gradsync run`. */
#include "base/portable.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- The supervisor -------------------------------------------------------------------------- */

/* Returns 0 if there is none. */
static uint64_t find_supervisor(int *local_rank) {
    char text[64], *rest;
    if (!gs_read_variable(GS_SUPERVISOR_VARIABLE, text, sizeof text))
        return 0;
    uint64_t name = strtoull(text, &rest, 10);
    return *rest == ':' && gs_parse_integer(rest + 1, 0, GRADSYNC_MAX_RANKS, local_rank) ? name : 0;
}

int gs_notice_send(uint64_t launch, gs_notice notice) {
    int socket = launch ? gs_connect_local(launch) : -1;
    if (socket >= 0 && !(gs_socket_is_same_user(socket, &(pid_t){0}) &&
                         gs_socket_send(socket, &notice, sizeof notice, NULL)))
        gs_socket_close(&socket);
    return socket;
}

/* ---- Restarts -------------------------------------------------------------------------------- */

/* The groups that a process makes after it has joined are part of the running job. */
static atomic_bool has_joined;

void gs_founder_has_joined(void) {
    gs_notice notice = {.kind = GS_NOTICE_MEMBER};
    uint64_t launch = find_supervisor(&notice.local_rank);
    int socket = gs_notice_send(launch, notice);
    gs_socket_close(&socket);
}

void gs_replacement_has_joined(void) {
    has_joined = true;
    gs_founder_has_joined();
}

static bool is_above_zero(const char *name) {
    char text[32];
    return gs_read_variable(name, text, sizeof text) &&
           gs_parse_integer(text, 1, INT32_MAX, &(int){0});
}

/* torchrun and Slurm do not say how far the job had got, so each of their restarts counts. */
bool gs_is_restart(void) {
    char text[32];
    bool is_declared;
    gs_read_variable(GS_REPLACEMENT_VARIABLE, text, sizeof text);
    if (has_joined)
        return false;
    if (gs_parse_boolean(text, &is_declared))
        return is_declared;
    return !strcmp(text, GS_REPLACES_MEMBER) || is_above_zero("TORCHELASTIC_RESTART_COUNT") ||
           is_above_zero("SLURM_RESTART_COUNT");
}

/* ---- How a process was started --------------------------------------------------------------- */

/* These differ between two starts of one command, by a shell, systemd, Slurm or `gradsync run`. */
static const char *const passing_variables[] = {
    "_=",        "SHLVL=",         "OLDPWD=",         "SSH_",     "TERM", "TMUX", "XDG_",
    "GRADSYNC_", "INVOCATION_ID=", "JOURNAL_STREAM=", "SYSTEMD_", "SLURM"};

static bool is_passing(const char *entry) {
    for (size_t i = 0; i < sizeof passing_variables / sizeof *passing_variables; i++)
        if (!strncmp(entry, passing_variables[i], strlen(passing_variables[i])))
            return true;
    return false;
}

/* The order of a command's words counts, and that of variables does not. */
static uint64_t digest_entries(const char *path, bool are_variables) {
    char chunk[4096], start[32] = "";
    size_t length = 0;
    uint64_t digest = 0, entry = 0;
    int file = gs_descriptor_own(open(path, O_RDONLY | O_CLOEXEC));
    for (ssize_t size; file >= 0 && (size = read(file, chunk, sizeof chunk)) > 0;) {
        for (const char *next = chunk; next < chunk + size; next++) {
            entry = gs_mix(entry, (unsigned char)*next);
            if (length < sizeof start - 1)
                start[length++] = *next;
            if (*next)
                continue;
            if (!are_variables)
                digest = gs_mix(digest, entry);
            else if (!is_passing(start))
                digest += entry;
            entry = length = 0;
        }
    }
    gs_descriptor_close(&file);
    return digest;
}

gs_origin gs_origin_of_process(void) {
    char text[32];
    bool is_declared = false;
    gs_read_variable(GS_REPLACEMENT_VARIABLE, text, sizeof text);
    gs_origin origin = {.command = digest_entries("/proc/self/cmdline", false),
                        .is_restart = gs_is_restart(),
                        .is_declared = gs_parse_boolean(text, &is_declared) && is_declared};
    origin.launch = find_supervisor(&origin.local_rank);
    /* A container that Kubernetes restarts has variables for whatever services exist by then. */
    if (!gs_variable_is_set("KUBERNETES_SERVICE_HOST"))
        origin.environment = digest_entries("/proc/self/environ", true);
    return origin;
}
