/* The program of the recovery soak's sharded jobs. The shards come back from snapshots, and nothing
 * guards the update, so whatever a failure has left in them must not reach a snapshot. */
#include "machines.h"
#include "recovery_soak.h"

enum {
    STEPS_PER_AUDIT = 2,
    AUDITS_PER_SAVE = 3
};

static const char path[] = "checkpoint.safetensors";

/* The weights' shard, and the step that they are those of. */
typedef struct sharded_state {
    tensor shard;
    int64_t step;
    gradsync_tensor tensors[2];
} sharded_state;

static struct program {
    soak_job *job;
    gradsync_reducer *reducer;
    size_t first; /* of the shard */
    tensor data, gradients, gradient_shard;
    gradsync_verdict *always;
    sharded_state live, loaded;
    gradsync_recovery recovery;
    uint64_t restored_in; /* 1 + the generation of this process's last restore */
    int64_t saved_step;   /* of the save under way, or -1 */
} own;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        gradsync_status tried = (call);                                                            \
        if (tried != GRADSYNC_OK)                                                                  \
            return tried;                                                                          \
    } while (0)

static void compare_with_replay(const sharded_state *state) {
    static float values[SOAK_WIDTH];
    CHECK(state->step >= 0 && state->step <= MAX_TRAINED_STEPS);
    me.memory->download(values, state->shard.data, bytes_of(state->shard), me.stream);
    for (size_t index = 0; index < state->shard.count; index++)
        CHECK_THAT(values[index] == replayed_weight(own.first + index, (size_t)state->step),
                   "weight %zu is %g after %d steps, which is not that of a serial replay",
                   own.first + index, (double)values[index], (int)state->step);
}

static void raise_to(_Atomic int64_t *newest, int64_t step) {
    for (int64_t known = *newest; known < step;)
        atomic_compare_exchange_weak(newest, &known, step);
}

/* ---- Starting, and starting again ------------------------------------------------------------ */

static void make_state(sharded_state *state, size_t count) {
    *state = (sharded_state){
        .shard = new_filled(GRADSYNC_F32, count, 0),
        .tensors = {[1] = state_tensor("step", (tensor){&state->step, 1, GRADSYNC_I64})}};
    state->tensors[0] = state_tensor("sums", (tensor){state->shard.data, SOAK_WIDTH, GRADSYNC_F32});
    state->tensors[0].sharded = state->tensors[1].on_host = true;
}

static gradsync_status set_up(void) {
    size_t count;
    TRY(gradsync_reducer_create(me.group, &CONFIG(.op = GRADSYNC_SUM, .separate_shards = true),
                                &own.reducer));
    own_reducer(own.reducer);
    own.gradients = new_tensor(GRADSYNC_F32, SOAK_WIDTH);
    TRY(gradsync_reducer_add(own.reducer, "sums", own.gradients.data, SOAK_WIDTH, GRADSYNC_F32));
    TRY(gradsync_reducer_shard(own.reducer, 0, &own.first, &count));
    own.gradient_shard = new_tensor(GRADSYNC_F32, count);
    TRY(gradsync_reducer_bind_shard(own.reducer, 0, own.gradient_shard.data));
    make_state(&own.live, count);
    make_state(&own.loaded, count);
    own.data = new_tensor(GRADSYNC_F32, SOAK_DATA);
    deal_shares(own.data, gradsync_rank(me.group), gradsync_num_workers(me.group));
    own.always = allocate(sizeof *own.always);
    me.memory->upload(own.always, &(gradsync_verdict){.apply = 1, .scale = 1}, sizeof *own.always,
                      me.stream);
    own.saved_step = -1;
    return gradsync_reducer_commit(own.reducer);
}

static gradsync_status load_checkpoint(sharded_state *state) {
    int64_t newest = own.job->newest_save;
    TRY(gradsync_checkpoint_load(me.group, path, state->tensors, 2, me.stream));
    compare_with_replay(state);
    CHECK_THAT(state->step >= newest, "the checkpoint has step %d, though step %d was saved",
               (int)state->step, (int)newest);
    return GRADSYNC_OK;
}

static gradsync_status go_back_to_checkpoint(void) {
    bool is_one_loss = own.recovery.lost == 1 || own.job->is_without_power;
    CHECK_WORDS(gradsync_last_error(), "lost");
    CHECK_THAT(!is_one_loss || own.recovery.generation != own.restored_in,
               "one loss has cost the snapshot: %s", gradsync_last_error());
    own.job->has_lost_a_snapshot = true;
    bool was_saved = own.job->newest_save > 0;
    gradsync_status status = load_checkpoint(&own.live);
    return status == GRADSYNC_ERR_FILE && !was_saved ? GRADSYNC_OK : status;
}

static gradsync_status go_back(void) {
    bool found;
    int64_t newest = own.job->newest_snapshot;
    gradsync_status status =
        gradsync_snapshot_restore(me.group, own.live.tensors, 2, me.stream, &found);
    if (status == GRADSYNC_ERR_ORDER)
        return go_back_to_checkpoint();
    TRY(status);
    own.restored_in = own.recovery.generation + 1;
    compare_with_replay(&own.live);
    CHECK_THAT(own.live.step >= newest || own.job->has_lost_a_snapshot,
               "the job is back at step %d, though that of step %d was whole", (int)own.live.step,
               (int)newest);
    return GRADSYNC_OK;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static gradsync_status take_snapshot(void) {
    gradsync_status status = gradsync_snapshot_take(me.group, own.live.tensors, 2, me.stream);
    if (status != GRADSYNC_ERR_FILE)
        return status;
    CHECK_WORDS(gradsync_last_error(), "group failed");
    return gradsync_snapshot_take(me.group, own.live.tensors, 2, me.stream);
}

static gradsync_status take_step(void) {
    sleep_for(0.02);
    CHECK(own.live.step < MAX_TRAINED_STEPS);
    copy_tensor(own.gradients, slice(own.data, (size_t)own.live.step++, SOAK_WIDTH), me.stream);
    TRY(gradsync_reducer_finish(own.reducer, me.stream));
    me.memory->guarded_update(own.live.shard.data, own.gradient_shard.data, own.live.shard.count,
                              own.always, me.stream);
    return take_snapshot();
}

/* A save is under way during most steps. */
static gradsync_status check_save_and_start_another(void) {
    TRY(gradsync_snapshot_wait(me.group));
    if (own.saved_step >= 0) {
        if (!own.job->has_lost_a_snapshot)
            raise_to(&own.job->newest_save, own.saved_step);
        TRY(load_checkpoint(&own.loaded));
        CHECK_EQ(own.loaded.step, own.saved_step);
    }
    own.saved_step = own.live.step;
    return gradsync_snapshot_save(me.group, path);
}

static gradsync_status train_until_the_end(void) {
    TRY(set_up());
    TRY(go_back());
    for (int audits = 0;; audits++) {
        for (int i = 0; i < STEPS_PER_AUDIT; i++)
            TRY(take_step());
        /* The second take has begun, so the first is whole. */
        raise_to(&own.job->newest_snapshot, own.live.step - 1);
        double votes = own.job->must_end;
        TRY(gradsync_all_reduce_scalars(me.group, &votes, 1, GRADSYNC_SUM));
        compare_with_replay(&own.live);
        count_audit(own.job);
        if (votes == SOAK_RANKS)
            return GRADSYNC_OK;
        if (audits % AUDITS_PER_SAVE == 0)
            TRY(check_save_and_start_another());
    }
}

void train_shards_through_faults(void) {
    own.job = (soak_job *)me.input;
    own.recovery.struct_size = sizeof own.recovery;
    prepare_to_join(&own.job->kind);
    OK(join());
    for (bool ends = false; !ends; release_all()) {
        gradsync_status status;
        do
            status = gradsync_group_recover(me.group, NULL, 0, me.stream, &own.recovery);
        while (status == GRADSYNC_ERR_TIMEOUT && !own.job->must_end);
        if (status != GRADSYNC_OK && own.job->must_end)
            break;
        OK(status);
        OK(gradsync_set_timeout(me.group, SOAK_TIMEOUT_S));
        status = train_until_the_end();
        CHECK_THAT(!status || gradsync_is_failure(status), "refused: %s", gradsync_last_error());
        ends = status == GRADSYNC_OK || own.job->must_end;
    }
}
