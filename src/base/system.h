/* Sleeping, writing, processes, background threads, and tasks that can be abandoned. */
#ifndef GRADSYNC_BASE_SYSTEM_H
#define GRADSYNC_BASE_SYSTEM_H

#include "base/error.h"
#include "base/wait.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

void gs_sleep(double seconds);

void gs_condition_init(pthread_cond_t *condition);
/* May return early. Returns false once the deadline, a gs_running_time() or INFINITY, has passed.
 */
bool gs_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);

/* Waits for room even on a non-blocking descriptor. Returns false, with errno set, on an error. */
bool gs_write_all(int descriptor, const char *data, size_t size);

/* Reads a process's state letter and its parent from /proc. Both are 0 if it cannot be read. */
char gs_process_state(pid_t process, pid_t *parent);

/* ---- Threads --------------------------------------------------------------------------------- */

/* Starts a thread that receives none of the application's signals. Returns 0 or an errno value. */
int gs_thread_create(pthread_t *thread, void *(*run)(void *), void *argument);
/* Does the same, names the thread, and sets the last error. `name` has at most 15 characters. */
gradsync_status gs_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument);
/* Whether gs_thread_start() started this thread, which then is not in a call of the program. */
bool gs_on_library_thread(void);

/* ---- Tasks ----------------------------------------------------------------------------------- */

/* A blocking call with no deadline of its own, on a thread that its owner can leave behind. The
 * owner embeds this first in a zeroed struct from the heap, which holds all that the call uses. */
typedef struct gs_task {
    void (*run)(struct gs_task *task);
    pthread_t thread;
    atomic_bool is_done;
    atomic_bool is_released; /* by the thread or by the owner; the second one frees the task */
} gs_task;

/* Takes the task over, and frees it if it cannot be started. */
gradsync_status gs_task_start(gs_task *task, const char *name, void (*run)(gs_task *task));
/* Returns whether it was done by the deadline. This is safe in a signal handler. */
bool gs_task_await(const gs_task *task, double deadline);
/* Frees a task that is done, and abandons any other, which then frees itself. Takes NULL. */
void gs_task_release(gs_task *task);

#endif
