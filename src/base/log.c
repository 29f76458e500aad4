#include "base/log.h"

#include "base/system.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- Writing --------------------------------------------------------------------------------- */

static const double write_timeout_s = 1;

/* Standard error is shared with other processes, so it cannot be made non-blocking. Each text is
 * therefore written by a task. Its thread blocks signals, so a SIGPIPE or SIGXFSZ from its write is
 * discarded when it ends. */
struct gs_log_write {
    gs_task task;
    double deadline;
    atomic_bool is_written;
    char text[];
};

/* This process's id while a write that timed out is still blocked. A forked child, which has no
 * such thread, has another id. */
static _Atomic pid_t blocked_process;

static void write_text(gs_task *task) {
    gs_log_write *self = (gs_log_write *)task;
    gs_write_all(STDERR_FILENO, self->text, strlen(self->text));
    self->is_written = true;
    blocked_process = 0;
}

static gs_log_write *start_write(const char *text) {
    size_t size = strlen(text) + 1;
    gs_log_write *self = blocked_process == getpid() ? NULL : calloc(1, sizeof *self + size);
    if (!self)
        return NULL;
    self->deadline = gs_running_time() + write_timeout_s;
    memcpy(self->text, text, size);
    char earlier_error[GS_MESSAGE_SIZE];
    gs_save_error(earlier_error);
    if (gs_task_start(&self->task, "gradsync-log", write_text) == GRADSYNC_OK)
        return self;
    gs_set_error("%s", earlier_error);
    return NULL;
}

void gs_log_await(const gs_log_write *self) {
    if (!self || gs_task_await(&self->task, self->deadline))
        return;
    blocked_process = getpid();
    if (self->is_written)
        blocked_process = 0;
}

bool gs_log_is_pending(const gs_log_write *self) {
    return self && !self->task.is_done;
}

void gs_log_end(gs_log_write *self) {
    gs_log_await(self);
    gs_task_release((gs_task *)self);
}

void gs_write_standard_error(const char *text) {
    gs_log_end(start_write(text));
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

gs_log_write *gs_log_start(gs_log_level level, int rank, const char *text) {
    static const char *const names[] = {"off", "error", "warn", "info"};
    char line[GS_MESSAGE_SIZE + 64];
    gs_log_level wanted;
    read_level(&wanted, line, sizeof line);
    if (level > wanted)
        return NULL;
    gs_format(line, sizeof line - 1, "gradsync[%d] %s: %s", rank, names[level], text);
    gs_make_plain(line);
    memcpy(line + strlen(line), "\n", 2);
    return start_write(line);
}

void gs_log(gs_log_level level, int rank, const char *format, ...) {
    char text[GS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    gs_log_end(gs_log_start(level, rank, text));
}
