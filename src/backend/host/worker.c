/* The thread that exchanges buckets while the program computes. */
#include "backend/host/host.h"

#include "backend/host/kernels/kernels.h"
#include "base/trace.h"

#define THREAD_NAME "gradsync-reduce"

static const double recheck_s = 0.05;

/* The caller holds the mutex, which is released while the item runs. `busy` is set before the
 * status is read, so a thread that has seen the failure and then an idle worker knows that no item
 * follows.
 */
static void run_next_job(gs_worker *worker, bool on_worker) {
    gs_work_item *next = &worker->queue[worker->first], item = *next;
    if (++next->buckets.begin == next->buckets.end) {
        worker->first = (worker->first + 1) % GS_QUEUED_CALLS;
        worker->length--;
    }
    worker->busy = on_worker;
    pthread_mutex_unlock(&worker->mutex);
    if (gs_control_status(worker->control) == GRADSYNC_OK &&
        item.run(item.context, &item.entry, item.buckets.begin) == GRADSYNC_OK)
        worker->succeeded++;
    pthread_mutex_lock(&worker->mutex);
    worker->busy = false;
    worker->done++;
    pthread_cond_signal(&worker->job_ended);
}

static void *run_jobs(void *argument) {
    gs_worker *worker = argument;
    gs_trace_name_thread(THREAD_NAME);
    gs_float_mode_enter();
    pthread_mutex_lock(&worker->mutex);
    while (!worker->stopping) {
        if (worker->length > 0 && !worker->caller_takes_over)
            run_next_job(worker, true);
        else
            pthread_cond_wait(&worker->job_submitted, &worker->mutex);
    }
    pthread_mutex_unlock(&worker->mutex);
    return NULL;
}

static void destroy_locks(gs_worker *worker) {
    pthread_cond_destroy(&worker->job_ended);
    pthread_cond_destroy(&worker->job_submitted);
    pthread_mutex_destroy(&worker->mutex);
}

/* This takes no lock, since it also runs in exit(). The failure ends any wait of the item. */
static void await_idle(void *worker) {
    while (((gs_worker *)worker)->busy)
        gs_sleep(0.0002);
}

void gs_worker_attach(gs_worker *worker, gs_control *control) {
    worker->control = control;
    gs_control_before_returning_failure(control, await_idle, worker);
}

gradsync_status gs_worker_start(gs_worker *worker) {
    if (worker->started)
        return GRADSYNC_OK;
    pthread_mutex_init(&worker->mutex, NULL);
    gs_condition_init(&worker->job_submitted);
    gs_condition_init(&worker->job_ended);
    gradsync_status status = gs_thread_start(&worker->thread, THREAD_NAME, run_jobs, worker);
    worker->started = status == GRADSYNC_OK;
    if (!worker->started)
        destroy_locks(worker);
    return status;
}

void gs_worker_stop(gs_worker *worker) {
    if (worker->control)
        gs_control_before_returning_failure(worker->control, NULL, NULL);
    if (!worker->started)
        return;
    gs_worker_complete(worker, worker->submitted);
    pthread_mutex_lock(&worker->mutex);
    worker->stopping = true;
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->job_submitted);
    pthread_join(worker->thread, NULL);
    destroy_locks(worker);
}

/* The caller holds the mutex. Running items here saves two thread switches. */
static void advance(gs_worker *worker) {
    worker->caller_takes_over = true;
    if (!worker->busy) {
        unsigned mode = gs_float_mode_enter();
        run_next_job(worker, false);
        gs_float_mode_leave(mode);
        return;
    }
    gs_condition_wait(&worker->job_ended, &worker->mutex, gs_running_time() + recheck_s);
    pthread_mutex_unlock(&worker->mutex);
    gs_control_abort_if_interrupted(worker->control);
    pthread_mutex_lock(&worker->mutex);
}

static void hand_back_and_unlock(gs_worker *worker) {
    bool has_jobs = worker->length > 0;
    worker->caller_takes_over = false;
    worker->known_done = worker->done;
    pthread_mutex_unlock(&worker->mutex);
    if (has_jobs)
        pthread_cond_signal(&worker->job_submitted);
}

uint64_t gs_worker_submit(gs_worker *worker, const gs_work_item *item) {
    gs_control_set_uses_caller_memory(worker->control, true);
    pthread_mutex_lock(&worker->mutex);
    gs_work_item *last = &worker->queue[(worker->first + worker->length - 1) % GS_QUEUED_CALLS];
    if (worker->length > 0 && last->entry.hash == item->entry.hash &&
        last->buckets.end == item->buckets.begin) {
        last->buckets.end = item->buckets.end;
    } else {
        while (worker->length == GS_QUEUED_CALLS)
            advance(worker);
        worker->queue[(worker->first + worker->length++) % GS_QUEUED_CALLS] = *item;
    }
    hand_back_and_unlock(worker);
    worker->submitted += item->buckets.end - item->buckets.begin;
    return worker->submitted;
}

void gs_worker_complete(gs_worker *worker, uint64_t ticket) {
    if (ticket <= worker->known_done)
        return;
    pthread_mutex_lock(&worker->mutex);
    while (worker->done < ticket)
        advance(worker);
    hand_back_and_unlock(worker);
    gs_control_set_uses_caller_memory(worker->control, worker->known_done < worker->submitted);
}
