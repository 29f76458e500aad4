/* Sleeping, writing and background threads. */
#ifndef GRADSYNC_BASE_SYSTEM_H
#define GRADSYNC_BASE_SYSTEM_H

#include "base/error.h"
#include "base/wait.h"

#include <pthread.h>

void gs_sleep(double seconds);

void gs_condition_init(pthread_cond_t *condition);
/* May return early. Returns false once the deadline, a gs_running_time() or INFINITY, has passed.
 */
bool gs_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);

/* Waits for room even on a non-blocking descriptor. Returns false, with errno set, on an error. */
bool gs_write_all(int descriptor, const char *data, size_t size);

/* Starts a thread that receives none of the application's signals. Returns 0 or an errno value. */
int gs_thread_create(pthread_t *thread, void *(*run)(void *), void *argument);
/* Does the same, names the thread, and sets the last error. `name` has at most 15 characters. */
gradsync_status gs_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument);
/* Whether gs_thread_start() started this thread, which then is not in a call of the program. */
bool gs_on_library_thread(void);

#endif
