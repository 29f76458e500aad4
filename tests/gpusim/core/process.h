/* What all of gpusim shares within a process: one lock, the settings, the counts and the handles.
 * Every sim_ function needs the lock unless it says otherwise. */
#ifndef GPUSIM_CORE_PROCESS_H
#define GPUSIM_CORE_PROCESS_H

#include "gpusim.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

enum {
    SIM_MAX_DEVICES = 256
};

typedef struct sim_configuration {
    int devices;                   /* those that CUDA_VISIBLE_DEVICES leaves */
    int physical[SIM_MAX_DEVICES]; /* their numbers on the machine */
    int multiprocessors, compute_capability;
    uint64_t seed, fail_at;
    int nccl_abort_ms;   /* how long each aborted launch takes */
    int nccl_version;    /* 0 for the header's */
    int nccl_peer_error; /* an ncclResult_t, or 0 if a lost or disagreeing peer is not reported */
    bool eager_loading, slow_teardown, allows_overlap, one_queue;
} sim_configuration;

extern sim_configuration sim_settings;
extern gpusim_counts sim_counts;
extern _Thread_local bool sim_in_host_function;

void sim_lock(void);
void sim_unlock(void);
void sim_wait(pthread_cond_t *condition);
void sim_wait_until(pthread_cond_t *condition, double deadline);

/* Starts a vendor's call: takes the lock, and reads the settings if this is the first. */
void sim_enter(const char *call);
/* The call that this thread entered last. */
const char *sim_call_name(void);
/* Appends a line to the file that GPUSIM_TRACE names, once the settings have been read. */
void sim_trace(const char *event, const char *subject);
/* Counts that call as fallible. True if it is the one that GPUSIM_FAIL_AT names. */
bool sim_inject_failure(void);
/* Whether this process was forked from one that had already called in. */
bool sim_forked(void);
uint64_t sim_random(void);

/* The application's objects. Using one that does not exist is a violation. */
typedef enum sim_handle_kind {
    SIM_STREAM,
    SIM_EVENT,
    SIM_GRAPH,
    SIM_GRAPH_EXEC,
    SIM_COMMUNICATOR,
    SIM_CUBLAS_HANDLE,
    SIM_HANDLE_KINDS
} sim_handle_kind;

void sim_handle_add(sim_handle_kind kind, void *handle);
void sim_handle_check(sim_handle_kind kind, const void *handle);
void sim_handle_remove(sim_handle_kind kind, const void *handle);

/* The rest needs no lock. */

_Noreturn void sim_violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
double sim_now(void);
/* The thread is detached, and takes none of the application's signals. */
void sim_start_thread(const char *name, void *(*run)(void *), void *argument);
/* Returns zeroed memory, and never NULL. */
void *sim_allocate(size_t bytes);
void *sim_reserve(void *items, size_t *capacity, size_t count, size_t item_bytes);

/* NOLINTBEGIN(bugprone-macro-parentheses, bugprone-sizeof-expression): takes types, pointers too */
#define SIM_LIST(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }
#define SIM_RESERVE(list, wanted)                                                                  \
    ((list).items = sim_reserve((list).items, &(list).capacity, wanted, sizeof *(list).items))
#define SIM_APPEND(list, ...)                                                                      \
    (SIM_RESERVE(list, (list).count + 1), (list).items[(list).count++] = (__VA_ARGS__))
/* NOLINTEND(bugprone-macro-parentheses, bugprone-sizeof-expression) */

#endif
