#include "worker.h"

#include "base/text.h"
#include "cli/common/common.h"
#include "cli/layout/layout.h"
#include "cli/measure/measure.h"

#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    MAX_CASES = 32,
    NAME_SIZE = 64
};

typedef struct worker {
    const cli_method *methods;
    int socket;
    double memory_at_start;
    cli_member member;
    cli_layout layout;
    cli_workload work;
    cli_case cases[MAX_CASES];
    char names[MAX_CASES][NAME_SIZE];
    size_t num_cases;
} worker;

/* Bytes of private memory, and this process's share of shared memory. */
static double memory_in_use(void) {
    double kibibytes = 0;
    malloc_trim(0);
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    if (!file)
        return 0;
    for (char line[128]; fgets(line, sizeof line, file);)
        if (strncmp(line, "Pss_Anon:", 9) == 0 || strncmp(line, "Pss_Shmem:", 10) == 0)
            kibibytes += strtod(strchr(line, ':') + 1, NULL);
    fclose(file);
    return 1024 * kibibytes;
}

static void unload(worker *self) {
    while (self->num_cases > 0)
        cli_case_destroy(&self->cases[--self->num_cases]);
    cli_workload_destroy(&self->work);
    cli_layout_free(&self->layout);
}

static gradsync_status load(worker *self, const char *dtype, const char *path) {
    cli_reducer_options choices = {.dtype_name = dtype};
    unload(self);
    cli_reducer_options_resolve(&choices);
    cli_reducer_options_load_layout(&choices, path, &self->layout);
    GS_TRY(cli_workload_create(&self->member, &self->layout, false, &self->work));
    dprintf(self->socket, "{}\n");
    return GRADSYNC_OK;
}

static gradsync_status find_case(worker *self, const char *name, cli_case **found) {
    for (*found = self->cases; *found < self->cases + self->num_cases; ++*found)
        if (strcmp((*found)->name, name) == 0)
            return GRADSYNC_OK;
    if (self->num_cases == MAX_CASES)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "more than %d methods", MAX_CASES);
    char *kept = self->names[self->num_cases];
    snprintf(kept, NAME_SIZE, "%s", name);
    if (!cli_case_find(self->methods, kept, *found) && !cli_case_find(cli_methods, kept, *found))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "unknown method '%s'", name);
    self->num_cases++;
    return cli_case_prepare(
        *found, &self->work,
        &(gradsync_reducer_config){.struct_size = sizeof(gradsync_reducer_config)});
}

static gradsync_status run(worker *self, int repetitions, const char *name) {
    cli_case *method;
    cli_sample sample;
    GS_TRY(find_case(self, name, &method));
    GS_TRY(cli_case_measure(method, repetitions, &sample));
    dprintf(self->socket,
            "{\"seconds\": %g, \"host_seconds\": %g, \"wrong\": %g, \"launches\": %g}\n",
            sample.seconds, sample.host_seconds, sample.wrong,
            sample.counts[CLI_LAUNCHES] + sample.counts[CLI_COPIES]);
    return GRADSYNC_OK;
}

static gradsync_status obey(worker *self, char *line) {
    const char *verb = strsep(&line, " \n"), *word = strsep(&line, " \n");
    const char *rest = strsep(&line, "\n");
    int repetitions;
    if (rest && strcmp(verb, "load") == 0)
        return load(self, word, rest);
    if (rest && strcmp(verb, "run") == 0 && gs_parse_integer(word, 1, 1 << 30, &repetitions))
        return run(self, repetitions, rest);
    if (strcmp(verb, "memory") != 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "unknown request '%s'", verb);
    dprintf(self->socket, "{\"extra_bytes\": %.0f}\n",
            memory_in_use() - self->memory_at_start - (double)self->work.arena_bytes);
    return GRADSYNC_OK;
}

static gradsync_status serve(worker *self, const char *version) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *path = getenv("PEERS_SOCKET");
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
    self->socket = socket(AF_UNIX, SOCK_STREAM, 0);
    FILE *requests = NULL;
    if (self->socket >= 0 && connect(self->socket, (void *)&address, sizeof address) == 0)
        requests = fdopen(self->socket, "r");
    if (!requests)
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot reach compare.py, which starts this: %s",
                        strerror(errno));
    dprintf(self->socket, "{\"version\": \"%s\"}\n", version);
    gradsync_status status = GRADSYNC_OK;
    for (char line[4096]; status == GRADSYNC_OK && fgets(line, sizeof line, requests);)
        status = obey(self, line);
    fclose(requests);
    return status;
}

int peer_serve(gradsync_memory memory, const cli_method *methods, const char *version) {
    worker self = {.methods = methods, .memory_at_start = memory_in_use()};
    cli_set_command("peers");
    gradsync_status status =
        cli_member_open((int)memory, (gradsync_group_config){.no_passthrough = true}, &self.member);
    if (status == GRADSYNC_OK)
        status = serve(&self, version);
    if (status != GRADSYNC_OK)
        cli_say("%s", gradsync_last_error());
    unload(&self);
    cli_member_close(&self.member);
    return status == GRADSYNC_OK ? 0 : CLI_FAILED;
}
