/* A reducer's part on the host. */
#ifndef GRADSYNC_BACKEND_HOST_EXCHANGER_H
#define GRADSYNC_BACKEND_HOST_EXCHANGER_H

#include "backend/host/host.h"

/* ---- Direct transfers ------------------------------------------------------------------------ */

/* The part of a transfer that lies in allocated memory, and so needs no ring. */

/* The same on every rank. A wire of another type would have nowhere to lie. */
static inline bool gs_goes_direct(const gs_conversion *conversion, const gs_span *span) {
    return span->window && conversion->send.from == conversion->send.to && !conversion->wire.block;
}

/* Runs the transfer for the spans that go direct, and counts their elements. It takes one round of
 * the channel, or none if there are no such elements. If it fails, it has cut the peers off. */
gradsync_status gs_direct_run(gs_channel *channel, const gs_host_transfer *transfer,
                              size_t *elements);

/* ---- The exchanger --------------------------------------------------------------------------- */

typedef struct gs_host_exchanger {
    gs_exchanger base;
    gs_host_group *group;
    gs_workload work;
    gradsync_verdict verdict;
    bool has_windows;      /* for some tensor */
    bool expects_clipping; /* the same on every rank */
    uint64_t *tickets;     /* by tensor id: of the item that await waits for */
    uint64_t last_ticket;  /* of any of its items */

    /* The current exchange, or the last. */
    const gs_step_args *step;
    /* Of the buckets that core has sent, the first `issued_buckets` are the worker's, or done. */
    size_t sent_buckets, issued_buckets;
    double weight;       /* of all ranks */
    bool measures_first; /* see gs_pass */
    gs_step_summary summary;
    gs_model_summary model_summary;
    gs_outcome outcome;
    bool *used; /* by tensor id */
    double began;
    gs_timeline timeline; /* has buckets only if the workload is profiled */
} gs_host_exchanger;

/* A bucket's tensors, as the list from which its transfer takes its spans. */
typedef struct gs_members {
    const gs_host_exchanger *exchanger;
    const size_t *ids;
    const gs_call *call;
} gs_members;

/* An all-reduce that neither casts nor scales, of what `span` makes of the bucket's tensors. It
 * fills in `members`, which must outlive it. */
gs_host_transfer gs_host_bucket_transfer(const gs_host_exchanger *exchanger, size_t bucket,
                                         const gs_logged_call *entry,
                                         gs_span (*span)(const void *, size_t),
                                         gs_members *members);

static inline unsigned gs_flags_of(const gs_host_exchanger *exchanger, const gs_step_args *step,
                                   size_t id) {
    return exchanger->work.sources[id].flags | step->all_flags;
}

/* A reducer that stages all tensors promises more after a failure than going direct can keep. */
static inline struct gs_window *gs_window_of(const gs_host_exchanger *exchanger, size_t id) {
    const gs_workload *work = &exchanger->work;
    bool may_go_direct = work->layout->communicates && !gs_layout_stages_all(work->layout);
    return may_go_direct ? (struct gs_window *)work->sources[id].allocation : NULL;
}

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_host_prepare(gs_backend *backend, const gs_workload *workload,
                                gs_exchanger **exchanger);
gradsync_status gs_host_replan(gs_exchanger *exchanger);
void gs_host_move(gs_exchanger *exchanger, gs_backend *backend);
gradsync_status gs_host_restart(gs_exchanger *exchanger, bool after_failure);
void gs_host_release(gs_exchanger *exchanger);

gradsync_status gs_host_distribute(gs_exchanger *exchanger, const gs_logged_call *entry,
                                   gradsync_stream stream);
gradsync_status gs_host_pack(gs_exchanger *exchanger, size_t bucket, void *flat, bool to_flat,
                             double factor, gradsync_stream stream);
gradsync_status gs_host_checksums(gs_exchanger *exchanger, uint64_t *checksums,
                                  gradsync_stream stream);

/* ---- Low rank -------------------------------------------------------------------------------- */

/* The matrices of an exchange at low rank: PowerSGD (Vogels, Karimireddy and Jaggi, 2019). */

/* Finds the factors of a bucket's matrices. It changes no tensor, residual or warm start. */
gradsync_status gs_low_rank_reduce(gs_host_exchanger *exchanger, size_t bucket);
/* Implements GS_STAGE_MEASURE_LOW_RANK. */
gradsync_status gs_low_rank_measure(gs_host_exchanger *exchanger);
/* Once the step is known to be applied: stores the results and what the next step needs. */
void gs_low_rank_apply(const gs_host_exchanger *exchanger);

/* ---- Steps ----------------------------------------------------------------------------------- */

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_host_begin(gs_exchanger *exchanger, const gs_step_args *step);
gradsync_status gs_host_send(gs_exchanger *exchanger, size_t bucket, bool finishing);
gradsync_status gs_host_run_stage(gs_exchanger *exchanger, gs_stage stage, gradsync_stream stream);
gradsync_status gs_host_complete_queued(gs_backend *backend);
gradsync_status gs_host_await(gs_exchanger *exchanger, gs_index_range ids, gradsync_stream stream);
void gs_host_drain(gs_backend *backend, gradsync_stream stream);
gradsync_status gs_host_hold(gs_exchanger *exchanger, const gs_step_args *step,
                             gradsync_stream stream);
gradsync_status gs_host_clear_verdict(gs_exchanger *exchanger, gradsync_stream stream);
void gs_host_outcome(const gs_exchanger *exchanger, gs_outcome *outcome, bool *used);
gradsync_status gs_host_timeline(gs_exchanger *exchanger, gs_timeline *timeline);

#endif
