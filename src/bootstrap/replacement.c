/* What a process knows of how it was started, and what it tells `gradsync run`. */
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* ---- The supervisor -------------------------------------------------------------------------- */

/* Returns 0 if there is none. */
static uint64_t find_supervisor(int *local_rank) {
    char text[64], *rest;
    if (!gs_read_variable(GS_SUPERVISOR_VARIABLE, text, sizeof text))
        return 0;
    uint64_t name = strtoull(text, &rest, 10);
    return *rest == ':' && gs_parse_integer(rest + 1, 0, GRADSYNC_MAX_RANKS, local_rank) ? name : 0;
}

static void notify(gs_notice_kind kind) {
    gs_notice notice = {kind, 0};
    uint64_t name = find_supervisor(&notice.local_rank);
    int socket = name ? gs_connect_local(name) : -1;
    if (socket >= 0 && gs_socket_is_same_user(socket, &(pid_t){0}))
        gs_socket_send(socket, &notice, sizeof notice, NULL);
    gs_socket_close(&socket);
}

/* ---- Restarts -------------------------------------------------------------------------------- */

/* The groups that a process makes after it has joined are part of the running job. */
static atomic_bool has_joined;

void gs_founder_has_joined(void) {
    notify(GS_NOTICE_MEMBER);
}

void gs_replacement_has_joined(void) {
    has_joined = true;
    notify(GS_NOTICE_MEMBER);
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

gs_origin gs_origin_of_process(void) {
    return (gs_origin){.launch = find_supervisor(&(int){0}), .is_restart = gs_is_restart()};
}
