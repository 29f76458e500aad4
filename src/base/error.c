#include "base/error.h"
#include "base/text.h"

#include <stdarg.h>
#include <string.h>

/* ---- Building text --------------------------------------------------------------------------- */

void gs_strbuf_add(gs_strbuf *buffer, const char *format, ...) {
    size_t used = strlen(buffer->text);
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(buffer->text + used, sizeof buffer->text - used, format, arguments);
    va_end(arguments);
}

/* ---- The last error -------------------------------------------------------------------------- */

static _Thread_local char last_error[GS_MESSAGE_SIZE];

void gs_set_error(const char *format, ...) {
    char message[GS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(message, sizeof message, format, arguments);
    va_end(arguments);
    gs_make_plain(message);
    memcpy(last_error, message, strlen(message) + 1);
}

const char *gradsync_last_error(void) {
    return last_error;
}

void gs_save_error(char message[GS_MESSAGE_SIZE]) {
    memcpy(message, last_error, strlen(last_error) + 1);
}

const char *gradsync_version(void) {
    return GRADSYNC_VERSION_TEXT;
}

bool gradsync_is_failure(gradsync_status status) {
    return gs_is_failure(status);
}

const char *gradsync_status_name(gradsync_status status) {
#define NAME(value)                                                                                \
    case value:                                                                                    \
        return #value
    switch (status) {
        NAME(GRADSYNC_OK);
        NAME(GRADSYNC_ERR_ARGUMENT);
        NAME(GRADSYNC_ERR_ORDER);
        NAME(GRADSYNC_ERR_UNSUPPORTED);
        NAME(GRADSYNC_ERR_FILE);
        NAME(GRADSYNC_ERR_MISMATCH);
        NAME(GRADSYNC_ERR_TIMEOUT);
        NAME(GRADSYNC_ERR_PEER);
        NAME(GRADSYNC_ERR_ABORTED);
        NAME(GRADSYNC_ERR_MEMORY);
        NAME(GRADSYNC_ERR_CUDA);
        NAME(GRADSYNC_ERR_NCCL);
        NAME(GRADSYNC_ERR_SYSTEM);
        NAME(GRADSYNC_ERR_JOINED);
    }
#undef NAME
    return "unknown status";
}

/* ---- Errors as values ------------------------------------------------------------------------ */

gs_failure gs_failure_of(gradsync_status status, const char *format, ...) {
    gs_failure failure = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(failure.message.text, sizeof failure.message.text, format, arguments);
    va_end(arguments);
    return failure;
}
