#include "base/log.h"

#include "base/system.h"
#include "base/text.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    WRITE_TIMEOUT_S = 1
};

/* ---- Writing --------------------------------------------------------------------------------- */

/* Standard error is shared with other processes, so it cannot be made non-blocking. Each text is
 * therefore written by a thread of its own, which the caller can stop waiting for. That thread
 * blocks signals, so a SIGPIPE or SIGXFSZ from its write is discarded when it ends. */
typedef struct pending_write {
    atomic_int users; /* the caller and the thread */
    bool timed_out;
    char text[];
} pending_write;

/* This process's id while a write that timed out is still blocked. A forked child, which has no
 * such thread, has another id. */
static _Atomic pid_t blocked_process;

static void release(pending_write *pending) {
    if (atomic_fetch_sub(&pending->users, 1) > 1)
        return;
    if (pending->timed_out)
        blocked_process = 0;
    free(pending);
}

static void *write_text(void *argument) {
    pending_write *pending = argument;
    gs_write_all(STDERR_FILENO, pending->text, strlen(pending->text));
    release(pending);
    return NULL;
}

void gs_write_standard_error(const char *text) {
    size_t size = strlen(text) + 1;
    pending_write *pending = blocked_process == getpid() ? NULL : malloc(sizeof *pending + size);
    if (!pending)
        return;
    atomic_init(&pending->users, 2);
    pending->timed_out = false;
    memcpy(pending->text, text, size);
    pthread_t thread;
    if (gs_thread_create(&thread, write_text, pending) != 0) {
        free(pending);
        return;
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += WRITE_TIMEOUT_S;
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        pthread_detach(thread);
        pending->timed_out = true;
        blocked_process = getpid();
    }
    release(pending);
}

/* ---- Levels ---------------------------------------------------------------------------------- */

/* Returns false, and gives the default level, if GRADSYNC_LOG names no level. */
static bool read_level(gs_log_level *level, char *value, size_t capacity) {
    static const char *const spellings[] = {"off|none", "error|errors", "warn|warning",
                                            "info|debug"};
    *level = GS_LOG_WARN;
    if (!gs_read_variable("GRADSYNC_LOG", value, capacity))
        return true;
    for (gs_log_level known = GS_LOG_OFF; known <= GS_LOG_INFO; known++) {
        if (gs_parse_word(value, spellings[known], NULL)) {
            *level = known;
            return true;
        }
    }
    return false;
}

gradsync_status gs_log_check_setting(void) {
    char value[64];
    gs_log_level level;
    if (read_level(&level, value, sizeof value))
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ARGUMENT, "GRADSYNC_LOG is \"%s\"; use off, error, warn or info",
                    value);
}

void gs_log(gs_log_level level, int rank, const char *format, ...) {
    static const char *const names[] = {"off", "error", "warn", "info"};
    char line[GS_MESSAGE_SIZE + 64];
    gs_log_level wanted;
    read_level(&wanted, line, sizeof line);
    if (level > wanted)
        return;
    gs_format(line, sizeof line, "gradsync[%d] %s: ", rank, names[level]);
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(line + strlen(line), GS_MESSAGE_SIZE, format, arguments);
    va_end(arguments);
    gs_make_plain(line);
    memcpy(line + strlen(line), "\n", 2);
    gs_write_standard_error(line);
}
