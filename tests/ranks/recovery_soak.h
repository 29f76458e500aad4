/* What the two halves of the recovery soak share: the ranks' program, and the parent's faults. */
#ifndef RANKS_RECOVERY_SOAK_H
#define RANKS_RECOVERY_SOAK_H

#include "harness/trainer.h"

#include <stdatomic.h>

enum {
    SOAK_RANKS = 4,
    SOAK_MIN_WORKERS = 2,
    SOAK_WIDTH = 1500,
    SOAK_DATA = MAX_TRAINED_STEPS + SOAK_WIDTH
};

#define SOAK_TIMEOUT_S 1.0

/* A graph of whatever `queue` queues on me.stream. */
typedef struct graph_calls {
    void *(*capture)(void (*queue)(void));
    void (*launch)(void *graph);
    void (*destroy)(void *graph);
} graph_calls;

/* Every kind of job has ranks that are killed, replaced and stopped. */
typedef struct soak_kind {
    int machines; /* 0, 2 with a witness, or 3. They are cut off, and with a witness lose power */
    bool saves;
    bool loads; /* it also goes back to its checkpoint, and all its ranks are killed at once */
    bool is_local_sgd;
    bool is_sharded; /* it goes back to snapshots, and saves them in the background */
    bool has_slow_ranks, has_slow_starts;
    const graph_calls *graphs;
} soak_kind;

/* In memory that the parent and the ranks share. */
typedef struct soak_job {
    soak_kind kind;
    uint64_t seed;
    _Atomic uint64_t groups[MAX_TRAINED_STEPS + 1]; /* by step: the generation and its size */
    _Atomic int64_t newest_save;                    /* the step of the latest that returned OK */
    atomic_bool has_state[SOAK_RANKS];    /* it has been audited since it was last disturbed */
    atomic_bool has_given_up[SOAK_RANKS]; /* and waits to be replaced */
    _Atomic double delay_s[SOAK_RANKS];   /* before its next step */
    atomic_int audits, full_audits;       /* in the second, all ranks took part */
    atomic_bool must_end;
    atomic_bool is_without_power;    /* a machine is */
    _Atomic int64_t newest_snapshot; /* the step of one that was whole */
    atomic_bool has_lost_a_snapshot;
} soak_job;

static inline int machine_of(const soak_kind *kind, int rank) {
    return kind->machines == 2 ? rank / 2 : rank - (rank == 3);
}

/* The ranks' `run`, with a soak_job as its input. */
void train_through_faults(void);
void train_shards_through_faults(void);

/* What those two share. */
void prepare_to_join(const soak_kind *kind);
/* Fills SOAK_DATA elements with the sum of a rank's samples. */
void deal_shares(tensor data, int rank, int ranks);
double replayed_weight(size_t index, size_t steps);
void count_audit(soak_job *of);

/* Runs that many jobs of the kind, or the one of GRADSYNC_TEST_SEED. */
void soak(soak_kind kind, uint64_t first_seed, int jobs);

#endif
