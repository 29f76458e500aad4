#include "backend/cuda/reducer/exchanger.h"

#include <stdlib.h>

/* The buckets' timers follow these. */
enum {
    STARTED,
    BACKWARD_ENDED,
    COMPLETE,
    STEP_TIMERS
};

typedef struct gs_timer {
    cudaEvent_t event;
    bool recorded;
} gs_timer;

gradsync_status gs_timers_restart(gs_timers *timers, size_t num_buckets) {
    size_t count = STEP_TIMERS + GS_MOMENTS * num_buckets;
    timers->num_buckets = num_buckets;
    if (count > timers->num_timers) {
        gs_timer *grown = reallocarray(timers->timers, count, sizeof *grown);
        if (!grown)
            return gs_out_of_memory("the profile's events");
        timers->timers = grown;
    }
    for (; timers->num_timers < count; timers->num_timers++)
        GS_CUDA(cudaEventCreate(&timers->timers[timers->num_timers].event));
    return GRADSYNC_OK;
}

void gs_timers_destroy(gs_timers *timers) {
    for (size_t i = 0; i < timers->num_timers; i++)
        (void)cudaEventDestroy(timers->timers[i].event);
    free(timers->timers);
}

static gradsync_status record(gs_timers *timers, size_t index, cudaStream_t stream) {
    if (!timers->running)
        return GRADSYNC_OK;
    timers->timers[index].recorded = true;
    return GS_CUDA_STATUS(cudaEventRecord(timers->timers[index].event, stream));
}

gradsync_status gs_timers_start(gs_timers *timers, cudaStream_t stream) {
    for (size_t i = 0; i < timers->num_timers; i++)
        timers->timers[i].recorded = false;
    timers->running = timers->num_timers > 0;
    return record(timers, STARTED, stream);
}

gradsync_status gs_timers_note(gs_timers *timers, gs_moment moment, size_t first_bucket,
                               size_t last_bucket, cudaStream_t stream) {
    for (size_t bucket = first_bucket; timers->running && bucket <= last_bucket; bucket++) {
        size_t index = STEP_TIMERS + GS_MOMENTS * bucket + moment;
        if (moment == GS_MOMENT_DONE || !timers->timers[index].recorded)
            GS_TRY(record(timers, index, stream));
    }
    return GRADSYNC_OK;
}

gradsync_status gs_timers_stop(gs_timers *timers, cudaStream_t caller, cudaStream_t last) {
    if (!timers->running)
        return GRADSYNC_OK;
    GS_TRY(record(timers, BACKWARD_ENDED, caller));
    /* This wait ensures that every event has happened once the step is done. */
    GS_CUDA(cudaStreamWaitEvent(last, timers->timers[BACKWARD_ENDED].event, 0));
    GS_TRY(record(timers, COMPLETE, last));
    timers->running = false;
    return GRADSYNC_OK;
}

/* No time is before `earliest`. An empty bucket is never sent, and so has no times of its own. */
static gradsync_status read_timer(const gs_timers *timers, size_t index, double earliest,
                                  double *seconds) {
    float milliseconds = 0;
    if (timers->timers[index].recorded)
        GS_CUDA(cudaEventElapsedTime(&milliseconds, timers->timers[STARTED].event,
                                     timers->timers[index].event));
    *seconds = fmax(milliseconds * 1e-3, earliest);
    return GRADSYNC_OK;
}

gradsync_status gs_timers_read(const gs_timers *timers, gs_timeline *timeline) {
    gs_bucket_times *times = timeline->buckets;
    for (size_t bucket = 0; bucket < timers->num_buckets; bucket++, times++) {
        size_t at = STEP_TIMERS + GS_MOMENTS * bucket;
        GS_TRY(read_timer(timers, at + GS_MOMENT_READY, 0, &times->ready));
        GS_TRY(read_timer(timers, at + GS_MOMENT_SENT, times->ready, &times->sent));
        GS_TRY(read_timer(timers, at + GS_MOMENT_DONE, times->sent, &times->done));
    }
    GS_TRY(read_timer(timers, BACKWARD_ENDED, 0, &timeline->backward_ended));
    return read_timer(timers, COMPLETE, timeline->backward_ended, &timeline->complete);
}
