/* Copies the ranks' output a whole line at a time, with the rank in front. */
#include "cli/run/run.h"

#include "base/system.h"
#include "cli/common/common.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

enum {
    LONGEST_LINE = 65536, /* a longer line is split */
    TAG_SIZE = 16
};

typedef struct line {
    size_t length;
    char text[LONGEST_LINE];
} line;

/* Source 2i is local rank i's standard output, and source 2i + 1 its standard error. */
struct run_relay {
    int first_rank;
    size_t count, open;
    struct pollfd *sources;
    line *unfinished;
    char tagged[TAG_SIZE + LONGEST_LINE + 1];
    bool failed[2];          /* whether a write to standard output, or standard error, has failed */
    pthread_mutex_t closing; /* keeps a source open while it is being resized */
    pthread_t thread;
    atomic_bool done;
};

run_relay *run_relay_create(const run_job *job) {
    run_relay *relay = cli_allocate(1, sizeof *relay);
    relay->first_rank = job->first_rank;
    relay->count = relay->open = 2 * (size_t)job->ranks;
    relay->sources = cli_allocate(relay->count, sizeof *relay->sources);
    relay->unfinished = cli_allocate(relay->count, sizeof *relay->unfinished);
    pthread_mutex_init(&relay->closing, NULL);
    return relay;
}

static bool open_terminal(int ends[2]) {
    struct termios settings;
    if (openpty(&ends[0], &ends[1], NULL, NULL, NULL) != 0)
        return false;
    for (int end = 0; end < 2; end++)
        fcntl(ends[end], F_SETFD, FD_CLOEXEC);
    if (tcgetattr(ends[1], &settings) == 0) {
        cfmakeraw(&settings);
        tcsetattr(ends[1], TCSANOW, &settings);
    }
    return true;
}

static bool copy_size(int stream, int pseudo_terminal) {
    struct winsize size;
    return ioctl(STDOUT_FILENO + stream, TIOCGWINSZ, &size) == 0 &&
           ioctl(pseudo_terminal, TIOCSWINSZ, &size) == 0;
}

bool run_relay_resize(run_relay *relay) {
    bool resized = false;
    pthread_mutex_lock(&relay->closing);
    for (size_t source = 0; source < relay->count; source++)
        resized |= copy_size((int)(source % 2), relay->sources[source].fd);
    pthread_mutex_unlock(&relay->closing);
    return resized;
}

bool run_relay_open(run_relay *relay, int local_rank, int outputs[2]) {
    for (int stream = 0; stream < 2; stream++) {
        /* Behind a pipe, stdio would buffer the output, and progress bars would have no width. */
        int ends[2];
        if (isatty(STDOUT_FILENO + stream) && open_terminal(ends))
            copy_size(stream, ends[0]);
        else if (pipe2(ends, O_CLOEXEC) != 0)
            return false;
        relay->sources[2 * local_rank + stream] = (struct pollfd){ends[0], POLLIN, 0};
        outputs[stream] = ends[1];
    }
    return true;
}

/* Returns false if the reader has gone, so that the rank gets the SIGPIPE that it would have got
 * without tags. After any other error the job goes on, since a full disk must not cost its work. */
static bool write_line(run_relay *relay, size_t source, const char *text, size_t length) {
    int rank = relay->first_rank + (int)(source / 2);
    size_t size = (size_t)snprintf(relay->tagged, TAG_SIZE, "[%d] ", rank);
    memcpy(relay->tagged + size, text, length);
    size += length;
    if (text[length - 1] != '\n' && text[length - 1] != '\r')
        relay->tagged[size++] = '\n';
    int stream = (int)(source % 2);
    if (gs_write_all(STDOUT_FILENO + stream, relay->tagged, size))
        return true;
    int error = errno;
    if (!relay->failed[stream])
        cli_say("cannot write the ranks' standard %s: %s", stream ? "error" : "output",
                strerror(error));
    relay->failed[stream] = true;
    return error != EPIPE;
}

/* A lone carriage return ends a line too, so that progress bars show. */
static bool ends_line(const line *buffer, size_t at) {
    const char *c = buffer->text + at;
    return c[0] == '\n' || (c[0] == '\r' && at + 1 < buffer->length && c[1] != '\n');
}

/* Returns false once the source has ended, or nobody reads its lines. */
static bool copy_lines(run_relay *relay, size_t source) {
    line *buffer = &relay->unfinished[source];
    ssize_t received = read(relay->sources[source].fd, buffer->text + buffer->length,
                            LONGEST_LINE - buffer->length);
    bool ended = received <= 0;
    buffer->length += ended ? 0 : (size_t)received;
    size_t start = 0;
    for (size_t at = 0; at < buffer->length; at++) {
        bool cut = at + 1 == buffer->length && (ended || at + 1 - start == LONGEST_LINE);
        if (!cut && !ends_line(buffer, at))
            continue;
        if (!write_line(relay, source, buffer->text + start, at + 1 - start))
            return false;
        start = at + 1;
    }
    buffer->length -= start;
    memmove(buffer->text, buffer->text + start, buffer->length);
    return !ended;
}

static void *copy_until_closed(void *argument) {
    run_relay *relay = argument;
    while (relay->open > 0) {
        if (poll(relay->sources, relay->count, -1) < 0)
            continue;
        for (size_t i = 0; i < relay->count; i++) {
            if (!relay->sources[i].revents || copy_lines(relay, i))
                continue;
            pthread_mutex_lock(&relay->closing);
            close(relay->sources[i].fd);
            relay->sources[i].fd = -1;
            pthread_mutex_unlock(&relay->closing);
            relay->open--;
        }
    }
    relay->done = true;
    return NULL;
}

bool run_relay_start(run_relay *relay) {
    return gs_thread_start(&relay->thread, "gs-relay", copy_until_closed, relay) == GRADSYNC_OK;
}

bool run_relay_finish(run_relay *relay, double seconds, bool *lost) {
    for (double deadline = gs_now() + seconds; !relay->done; gs_sleep(0.001))
        if (gs_now() > deadline)
            return false;
    pthread_join(relay->thread, NULL);
    *lost = relay->failed[0] || relay->failed[1];
    pthread_mutex_destroy(&relay->closing);
    free(relay->sources);
    free(relay->unfinished);
    free(relay);
    return true;
}
