/* A reducer's part on the GPU. The GPU must be current for all calls in this directory. */
#ifndef GRADSYNC_BACKEND_CUDA_REDUCER_EXCHANGER_H
#define GRADSYNC_BACKEND_CUDA_REDUCER_EXCHANGER_H

#include "backend/cuda/comm/comm.h"
#include "backend/cuda/runtime/runtime.h"

/* ---- Tickets --------------------------------------------------------------------------------- */

/* What await waits for. A ticket is a numbered point on the unflatten stream, and each tensor has
 * that of its latest transfer. The tickets share a ring of events. An event that has been reused
 * stands for a later point on the same stream, so waiting for it is still right. */

typedef struct gs_ticket_event {
    cudaEvent_t event;
    unsigned long long capture_id; /* of its last record */
} gs_ticket_event;

/* Starts zeroed. Tickets count from 1, and 0 stands for none. */
typedef struct gs_tickets {
    gs_ticket_event *ring;
    size_t num_events;
    uint64_t issued;
    uint64_t *of_tensor; /* by id */
} gs_tickets;

/* The tickets must be destroyed even if this fails. */
gradsync_status gs_tickets_create(gs_tickets *tickets, size_t num_tensors, size_t num_transfers);
void gs_tickets_destroy(gs_tickets *tickets);

/* ---- Timers ---------------------------------------------------------------------------------- */

/* With GRADSYNC_PROFILE=1, events record when the GPU reaches each point of a step. */

typedef enum gs_moment {
    GS_MOMENT_READY,
    GS_MOMENT_SENT,
    GS_MOMENT_DONE,
    GS_MOMENTS
} gs_moment;

/* Zeroed timers record nothing. */
typedef struct gs_timers {
    struct gs_timer *timers;
    size_t num_timers, num_buckets; /* a replan to fewer buckets keeps its timers */
    bool running;
} gs_timers;

gradsync_status gs_timers_restart(gs_timers *timers, size_t num_buckets);
void gs_timers_destroy(gs_timers *timers);

gradsync_status gs_timers_start(gs_timers *timers, cudaStream_t stream);
/* Records a moment of these buckets. Of several transfers, the first counts as SENT and the last as
 * DONE. */
gradsync_status gs_timers_note(gs_timers *timers, gs_moment moment, size_t first_bucket,
                               size_t last_bucket, cudaStream_t stream);
/* `caller` holds backward, and does not yet wait for `last`, which holds the end of the step. */
gradsync_status gs_timers_stop(gs_timers *timers, cudaStream_t caller, cudaStream_t last);
/* The step must be done. */
gradsync_status gs_timers_read(const gs_timers *timers, gs_timeline *timeline);

/* ---- The exchanger --------------------------------------------------------------------------- */

/* One transfer on its way through the three streams. */
typedef struct gs_transfer_op {
    const gs_transfer *transfer;
    gs_call_kind call;  /* ALL_REDUCE, REDUCE_SCATTER, BROADCAST or ALL_GATHER */
    bool in_rank_order; /* the library adds the terms, and NCCL only moves them */
    int root;
    gs_move flatten, unflatten;     /* neither is launched if it has no tiles */
    const gs_scaling *scale_sum_by; /* for the sum in rank order; NULL leaves it unscaled */
    size_t staged_from; /* where NCCL's buffer starts in the slot; 0 unless tensors are skipped */
    uint64_t ticket;    /* recorded behind its unflatten, unless it is 0 */
    bool is_followed;   /* more of the operation is queued at once, and will report progress */
} gs_transfer_op;

/* The reducer's open operation: a step, a broadcast or a gather. */
typedef struct gs_pipeline {
    gs_stream_operation operation;
    bool slot_is_used[GS_MAX_SLOTS];
    gs_transfer_op in_flight; /* sent and not yet unflattened, unless its transfer is NULL */
} gs_pipeline;

typedef struct gs_cuda_exchanger {
    gs_exchanger base;
    gs_cuda_group *group;
    gs_workload work;
    gs_staging_plan staging;
    gs_registered registered_staging; /* GS_BLOCK_UNTIL_REPLAN, if it is registered */
    cudaEvent_t slot_is_free[GS_MAX_SLOTS];
    gs_step_report *report; /* in mapped memory */
    uint64_t *sent_sources; /* what GS_BUFFER_SOURCES will hold once the queued work has run */
    bool in_graph;          /* a replay may change GS_BUFFER_SOURCES at any time */
    void *dummy_buffer;     /* used by the warm-up, and kept only if that fails */
    struct gs_low_rank *low_rank;
    gs_timers timers;
    gs_tickets tickets;
    gs_deferred_free deferred_free;
    gs_pipeline pipeline;
    /* The step under way. */
    const gs_step_args *step;
    gs_scaling scaling;
    bool awaits_weights;    /* the ranks' weights are yet to be exchanged */
    size_t updated_buckets; /* the kernels know these buckets' sources */
} gs_cuda_exchanger;

static inline void *gs_device_buffer(const gs_cuda_exchanger *self, gs_buffer_id id) {
    return gs_buffer_address(&self->base, id);
}

/* Blocks. The memory must not be in use. */
gradsync_status gs_exchanger_copy(const gs_cuda_exchanger *self, void *to, const void *from,
                                  size_t bytes, enum cudaMemcpyKind kind);
/* Tells the kernels of these buckets' addresses and flags, where they have changed. */
gradsync_status gs_exchanger_update_sources(gs_cuda_exchanger *self, size_t first_bucket,
                                            size_t end_bucket, cudaStream_t stream);
/* All tiles of the transfer, in all of its parts. */
gs_tiles gs_exchanger_tiles(const gs_cuda_exchanger *self, const gs_transfer *transfer);
/* Keeps only this rank's part, and takes it to lie in the separate shards if there are any. */
void gs_exchanger_keep_shards(const gs_cuda_exchanger *self, gs_tiles *tiles);

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_cuda_prepare(gs_cuda_group *group, const gs_workload *workload,
                                gs_exchanger **exchanger);
gradsync_status gs_cuda_replan(gs_cuda_exchanger *self);
void gs_cuda_release(gs_cuda_exchanger *self);
void gs_cuda_take_failed_steps(gs_exchanger *exchanger, gs_failed_steps *failed);
void gs_cuda_move(gs_exchanger *exchanger, gs_backend *backend);
gradsync_status gs_cuda_restart(gs_cuda_exchanger *self, bool after_failure);

/* ---- Transfers ------------------------------------------------------------------------------- */

/* An op that moves the transfer's staged tensors in all parts, bit for bit. */
gs_transfer_op gs_transfer_op_of(const gs_cuda_exchanger *self, const gs_transfer *transfer,
                                 gs_call_kind call);

static inline gs_call_kind gs_reducing_call(const gs_dataflow *flow) {
    return gs_ends_in_shard(flow) ? GS_CALL_REDUCE_SCATTER : GS_CALL_ALL_REDUCE;
}

/* Starts self->pipeline.operation on the flatten stream. The caller closes it, after a flush. */
gradsync_status gs_pipeline_open(gs_cuda_exchanger *self, bool captured, gs_watch watch);
/* Queues a transfer. Its unflatten may be held back until the next run or flush. */
gradsync_status gs_pipeline_run(gs_cuda_exchanger *self, const gs_transfer_op *op);
/* Queues the unflatten that was held back, if any. */
gradsync_status gs_pipeline_flush(gs_cuda_exchanger *self);

/* Gives the transfer's tensors among `ids` a ticket, which follows all that has been queued. */
gradsync_status gs_pipeline_issue_ticket(gs_cuda_exchanger *self, const gs_transfer *transfer,
                                         gs_index_range ids);
gradsync_status gs_cuda_await(gs_cuda_exchanger *self, gs_index_range ids, cudaStream_t stream);

/* Memory that stands in for the tensors that go in place, each cut to 1 / shrink of its size. */
typedef struct gs_dummy_buffer {
    char *memory;
    size_t shrink;
} gs_dummy_buffer;

/* Queues only the NCCL stage of a transfer. `dummy` may be NULL. */
gradsync_status gs_pipeline_communicate(gs_cuda_exchanger *self, const gs_transfer_op *op,
                                        const gs_dummy_buffer *dummy);

const void *gs_cuda_staging_of(const gs_exchanger *exchanger, size_t bucket);

/* ---- Weights and the summary ----------------------------------------------------------------- */

/* The two small collectives of a step: the ranks' weights before the first transfer, and their
 * summaries after the last. Both go on the NCCL stream. */
gradsync_status gs_exchange_weights(gs_cuda_exchanger *self);
gradsync_status gs_exchange_summary(gs_cuda_exchanger *self);
/* A third, on the model_group. It follows the work on `stream`, which waits for it. */
gradsync_status gs_exchange_model_summary(gs_cuda_exchanger *self, cudaStream_t stream);

/* ---- Low rank -------------------------------------------------------------------------------- */

/* PowerSGD on the GPU. For each matrix: P = M W, summed over the ranks and orthogonalised; then
 * Q = M^T P, summed too; the result is P Q^T. W is the warm start. */

gradsync_status gs_cuda_low_rank_open(gs_cuda_exchanger *self);
/* Also safe if it was never opened. */
void gs_cuda_low_rank_close(gs_cuda_exchanger *self);
/* Finds the matrices of each bucket that cuBLAS can batch. */
gradsync_status gs_cuda_low_rank_plan(gs_cuda_exchanger *self);
/* These run every product, or every transfer, on the NCCL stream, and change nothing that lasts. */
gradsync_status gs_cuda_low_rank_warm_up_products(gs_cuda_exchanger *self);
gradsync_status gs_cuda_low_rank_warm_up_transfers(gs_cuda_exchanger *self);

/* Finds the factors of a bucket's matrices. `is_followed` is as in gs_transfer_op. */
gradsync_status gs_cuda_low_rank_reduce(gs_cuda_exchanger *self, size_t bucket, bool is_followed);
/* These implement GS_STAGE_MEASURE_LOW_RANK and GS_STAGE_APPLY_LOW_RANK. */
gradsync_status gs_cuda_low_rank_measure(gs_cuda_exchanger *self);
gradsync_status gs_cuda_low_rank_apply(gs_cuda_exchanger *self);

/* ---- Steps ----------------------------------------------------------------------------------- */

/* These implement the operations of gs_backend_ops that have the same names. Unless a step fails,
 * none of them allocates or waits for the device. */
gradsync_status gs_cuda_begin(gs_cuda_exchanger *self, const gs_step_args *step);
gradsync_status gs_cuda_send(gs_cuda_exchanger *self, size_t bucket, bool finishing);
gradsync_status gs_cuda_run_stage(gs_cuda_exchanger *self, gs_stage stage, cudaStream_t stream);
gradsync_status gs_cuda_hold(gs_cuda_exchanger *self, const gs_step_args *step,
                             cudaStream_t stream);
gradsync_status gs_cuda_clear_verdict(gs_cuda_exchanger *self, cudaStream_t stream);
void gs_cuda_outcome(const gs_exchanger *exchanger, gs_outcome *outcome, bool *used);
uint64_t gs_cuda_replays(const gs_exchanger *exchanger);

/* ---- Between steps --------------------------------------------------------------------------- */

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_cuda_distribute(gs_cuda_exchanger *self, const gs_call *call,
                                   cudaStream_t stream);
gradsync_status gs_cuda_pack(gs_cuda_exchanger *self, size_t bucket, void *flat, bool to_flat,
                             double factor, cudaStream_t stream);
gradsync_status gs_cuda_checksums(gs_cuda_exchanger *self, uint64_t *checksums,
                                  cudaStream_t stream);

#endif
