#include "base/system.h"

#include "base/trace.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static struct timespec to_timespec(double seconds) {
    double whole = floor(seconds);
    return (struct timespec){.tv_sec = (time_t)whole, .tv_nsec = (long)((seconds - whole) * 1e9)};
}

void gs_sleep(double seconds) {
    struct timespec duration = to_timespec(seconds);
    nanosleep(&duration, NULL);
}

void gs_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool gs_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline) {
    if (isinf(deadline)) {
        pthread_cond_wait(condition, mutex);
        return true;
    }
    double pause_s = fmin(fmax(deadline - gs_running_time(), 0), GS_CLOCK_READING_S);
    struct timespec until = to_timespec(gs_now() + pause_s);
    pthread_cond_timedwait(condition, mutex, &until);
    return gs_running_time() < deadline;
}

bool gs_write_all(int descriptor, const char *data, size_t size) {
    while (size > 0) {
        ssize_t written = write(descriptor, data, size);
        if (written >= 0) {
            data += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){descriptor, POLLOUT, 0}, 1, -1);
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

char gs_process_state(pid_t process, pid_t *parent) {
    char text[256];
    *parent = 0;
    snprintf(text, sizeof text, "/proc/%d/stat", (int)process);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    /* The line reads "ID (NAME) STATE PARENT ...", and the name may hold any character. */
    const char *name_end = strrchr(text, ')');
    if (!name_end || strlen(name_end) <= 4)
        return 0;
    *parent = (pid_t)strtol(name_end + 4, NULL, 10);
    return name_end[2];
}

/* ---- Threads --------------------------------------------------------------------------------- */

typedef struct thread_start {
    const char *name;
    void *(*run)(void *);
    void *argument;
    sem_t taken;
} thread_start;

static _Thread_local bool is_library_thread;

bool gs_on_library_thread(void) {
    return is_library_thread;
}

static void *run_named(void *argument) {
    thread_start *start = argument;
    void *(*run)(void *) = start->run;
    argument = start->argument;
    is_library_thread = true;
    pthread_setname_np(pthread_self(), start->name);
    gs_trace_name_thread(start->name);
    sem_post(&start->taken);
    return run(argument);
}

int gs_thread_create(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    /* Faults belong to the thread that causes them, and crash handlers should see them. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

gradsync_status gs_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument) {
    thread_start start = {.name = name, .run = run, .argument = argument};
    sem_init(&start.taken, 0, 0);
    int error = gs_thread_create(thread, run_named, &start);
    while (!error && sem_wait(&start.taken) != 0)
        continue;
    sem_destroy(&start.taken);
    if (error)
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot start the %s thread: %s", name,
                        strerror(error));
    return GRADSYNC_OK;
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

static void *run_task(void *argument) {
    gs_task *task = argument;
    task->run(task);
    task->is_done = true;
    if (atomic_exchange(&task->is_released, true))
        free(task);
    return NULL;
}

gradsync_status gs_task_start(gs_task *task, const char *name, void (*run)(gs_task *task)) {
    task->run = run;
    gradsync_status status = gs_thread_start(&task->thread, name, run_task, task);
    if (status != GRADSYNC_OK)
        free(task);
    return status;
}

bool gs_task_await(const gs_task *task, double deadline) {
    while (!task->is_done && gs_running_time() < deadline)
        gs_sleep(2e-4);
    return task->is_done;
}

void gs_task_release(gs_task *task) {
    if (!task)
        return;
    if (task->is_done) {
        pthread_join(task->thread, NULL);
        free(task);
        return;
    }
    pthread_detach(task->thread);
    if (atomic_exchange(&task->is_released, true))
        free(task);
}
