/* Errors: the calling thread's last one, and one that is kept as a value. */
#ifndef GRADSYNC_BASE_ERROR_H
#define GRADSYNC_BASE_ERROR_H

#include <gradsync/gradsync.h>

/* ---- The last error -------------------------------------------------------------------------- */

enum {
    GS_MESSAGE_SIZE = 4096
};

#define GS_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns from the enclosing function unless `call` gives GRADSYNC_OK. */
#define GS_TRY(call)                                                                               \
    do {                                                                                           \
        gradsync_status tried = (call);                                                            \
        if (tried != GRADSYNC_OK)                                                                  \
            return tried;                                                                          \
    } while (0)

/* Sets the last error. Control characters become '?'. An argument may be gradsync_last_error()
 * itself. */
__attribute__((cold)) void gs_set_error(const char *format, ...) GS_PRINTF(1);

/* Copies the thread's last error, so that it can outlast later calls or reach another thread. */
void gs_save_error(char message[GS_MESSAGE_SIZE]);

/* Sets the message and yields `status`. It is a macro so that static analysers see the value. */
#define gs_error(status, ...) (gs_set_error(__VA_ARGS__), (status))

#define gs_out_of_memory(what) gs_error(GRADSYNC_ERR_MEMORY, "out of host memory for %s", (what))

/* A failure ends the group, whereas any other error only refuses one call. */
static inline bool gs_is_failure(gradsync_status status) {
    return status >= GRADSYNC_ERR_MISMATCH;
}

/* An error of one rank, such as running out of memory, which is PEER on the others. */
static inline bool gs_is_local_failure(gradsync_status status) {
    return status >= GRADSYNC_ERR_MEMORY && status <= GRADSYNC_ERR_SYSTEM;
}

/* ---- Building text --------------------------------------------------------------------------- */

/* Text that is built piece by piece, without allocating. What does not fit is dropped. */

typedef struct gs_strbuf {
    char text[GS_MESSAGE_SIZE];
} gs_strbuf;

void gs_strbuf_add(gs_strbuf *buffer, const char *format, ...) GS_PRINTF(2);

/* ---- Errors as values ------------------------------------------------------------------------ */

/* An error as a value, which can be kept or sent to another rank. */

typedef struct gs_failure {
    gradsync_status status;
    gs_strbuf message;
} gs_failure;

gs_failure gs_failure_of(gradsync_status status, const char *format, ...) GS_PRINTF(2);

#endif
