/* The thread that keeps a rank from hanging. It times transfers while the application is anywhere,
 * inside cudaStreamSynchronize too, and aborts NCCL when the group fails. Since NCCL's abort and
 * destroy can hang themselves, it also does the teardown, and can be abandoned. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_WATCHDOG_H
#define GRADSYNC_BACKEND_CUDA_COMM_WATCHDOG_H

#include "backend/cuda/comm/communicator.h"

typedef struct gs_watchdog_duty {
    const gs_context *context;
    gs_comm *comm;
    void *owner;                    /* from malloc(); holds the watchdog */
    void (*dismantle)(void *owner); /* runs in the GPU's context, after NCCL's teardown */
} gs_watchdog_duty;

/* Starts zeroed. */
typedef struct gs_watchdog {
    gs_watchdog_duty duty;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool started, closing, is_done_with_control, has_aborted, has_ended;
    atomic_bool abandoned;
    double abort_deadline; /* 0 until someone waits for the abort */
} gs_watchdog;

gradsync_status gs_watchdog_start(gs_watchdog *watchdog, gs_watchdog_duty duty);
/* Waits for NCCL's abort after a failure. False if the deadline passed first: freeing device memory
 * might then never return. */
bool gs_watchdog_await_abort(gs_watchdog *watchdog);
bool gs_watchdog_has_aborted(gs_watchdog *watchdog);
void gs_watchdog_start_closing(gs_watchdog *watchdog);
/* Dismantles and frees the owner. If NCCL's teardown outlasts the deadline, this returns, and the
 * thread does both when the teardown ends. */
void gs_watchdog_close(gs_watchdog *watchdog);

#endif
