/* Lines on standard error, filtered by GRADSYNC_LOG: off, error, warn (the default) or info. */
#ifndef GRADSYNC_BASE_LOG_H
#define GRADSYNC_BASE_LOG_H

#include "base/error.h"

typedef enum gs_log_level {
    GS_LOG_OFF,
    GS_LOG_ERROR,
    GS_LOG_WARN,
    GS_LOG_INFO
} gs_log_level;

void gs_log(gs_log_level level, int rank, const char *format, ...) GS_PRINTF(3);

/* Writes whole lines, whatever the level. Like gs_log(), this raises no signal, takes no lock of
 * stdio, and waits at most a second. While standard error stays blocked after that, further text is
 * dropped at once. Neither function is safe in a signal handler. */
void gs_write_standard_error(const char *text);

/* gs_log() in two halves, for a thread that must not wait. A line that is dropped gives NULL, which
 * the other three take. */
typedef struct gs_log_write gs_log_write;
gs_log_write *gs_log_start(gs_log_level level, int rank, const char *text);
/* Any thread may call these two, and so may a signal handler. */
bool gs_log_is_pending(const gs_log_write *self);
void gs_log_await(const gs_log_write *self);
/* Awaits the line, and frees it. */
void gs_log_end(gs_log_write *self);

/* Returns ARGUMENT if GRADSYNC_LOG names no level. */
gradsync_status gs_log_check_setting(void);

#endif
