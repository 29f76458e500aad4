/* The program that the recovery soak's ranks run. Each step sums a fixed batch of samples, which
 * are dealt to the present ranks. So the weights after a step are known, whatever has happened, and
 * every audit and every checkpoint is compared with a serial replay. */
#include "machines.h"
#include "recovery_soak.h"

#include <unistd.h>

enum {
    BATCH = 12,
    STEPS_PER_AUDIT = 2
};

/* Step s subtracts elements s to s + SOAK_WIDTH of each sample from SUMS, and 1 for each from SEEN.
 */
enum {
    SUMS,
    SEEN,
    WEIGHTS,
    POSITIONS = WEIGHTS,
    STATE
};

static const char path[] = "checkpoint.safetensors";

static struct program {
    soak_job *job;
    const soak_kind *kind;
    model net;
    tensor weights[WEIGHTS], data[WEIGHTS], input;
    gradsync_verdict *always; /* for local SGD's inner updates */
    struct {
        int64_t uncounted;   /* the step, less the reducer's count */
        int64_t last_return; /* the step from which the job last went back to its checkpoint */
    } positions;
    gradsync_tensor state[STATE];
    gradsync_recovery recovery;
    int64_t step;
    void *graph;
} own;

/* ---- The data and its replay ----------------------------------------------------------------- */

static double share_at(int rank, int ranks, size_t index) {
    double sum = 0;
    for (int sample = rank; sample < BATCH; sample += ranks)
        sum += (double)(mix((uint64_t)sample, index) % 16);
    return sum;
}

void deal_shares(tensor data, int rank, int ranks) {
    static double shares[SOAK_DATA];
    for (size_t index = 0; index < SOAK_DATA; index++)
        shares[index] = share_at(rank, ranks, index);
    put(data, shares);
}

double replayed_weight(size_t index, size_t steps) {
    static double before[SOAK_DATA + 1];
    for (size_t at = 0; before[SOAK_DATA] == 0; at++)
        before[at + 1] = before[at] + share_at(0, 1, at);
    return before[index] - before[index + steps];
}

/* With local SGD every rank takes the whole batch, so that averaging must change nothing. */
static void deal_samples(void) {
    int rank = own.kind->is_local_sgd ? 0 : gradsync_rank(me.group);
    int ranks = own.kind->is_local_sgd ? 1 : gradsync_num_workers(me.group),
        samples = BATCH / ranks;
    deal_shares(own.data[SUMS], rank, ranks);
    fill(own.data[SEEN], samples);
}

/* Returns the step that the weights are those of. */
static int64_t compare_with_replay(void) {
    static float sums[SOAK_WIDTH];
    float seen = 0;
    me.memory->download(&seen, own.weights[SEEN].data, sizeof seen, me.stream);
    me.memory->download(sums, own.weights[SUMS].data, sizeof sums, me.stream);
    CHECK_THAT(seen <= 0 && seen > -BATCH * MAX_TRAINED_STEPS && fmodf(seen, BATCH) == 0,
               "%g samples were seen", (double)-seen);
    size_t step = (size_t)-seen / BATCH;
    for (size_t index = 0; index < SOAK_WIDTH; index++)
        CHECK_THAT(sums[index] == replayed_weight(index, step),
                   "weight %zu is %g after %zu steps, but %g in a serial replay", index,
                   (double)sums[index], step, replayed_weight(index, step));
    return (int64_t)step;
}

static int64_t counted_steps(void) {
    return (int64_t)state_of(own.net).current_step;
}

static void check_weights_and_counter(void) {
    own.step = compare_with_replay();
    CHECK_THAT(own.step == own.positions.uncounted + counted_steps(),
               "the weights have had %d updates, but the counter says %d", (int)own.step,
               (int)(own.positions.uncounted + counted_steps()));
}

/* ---- Checkpoints ----------------------------------------------------------------------------- */

static gradsync_status load_checkpoint(gradsync_group *group) {
    int64_t newest = own.job->newest_save;
    gradsync_status status = gradsync_checkpoint_load(group, path, own.state, WEIGHTS, me.stream);
    if (status != GRADSYNC_OK)
        return status;
    own.step = compare_with_replay();
    own.positions.uncounted = own.step - counted_steps();
    CHECK_THAT(own.step >= newest, "the checkpoint has step %d, though step %d was saved",
               (int)own.step, (int)newest);
    return GRADSYNC_OK;
}

static gradsync_status save_or_go_back(void) {
    if (own.kind->loads && own.step >= own.positions.last_return + 12) {
        own.positions.last_return = own.step;
        return load_checkpoint(me.group);
    }
    if (own.step % 4 >= 2 && own.step > 4)
        return GRADSYNC_OK;
    gradsync_status status =
        gradsync_checkpoint_save(me.group, path, own.state, WEIGHTS, me.stream);
    for (int64_t newest = own.job->newest_save; status == GRADSYNC_OK && newest < own.step;)
        atomic_compare_exchange_weak(&own.job->newest_save, &newest, own.step);
    return status;
}

static void check_last_checkpoint(void) {
    gradsync_group *alone = NULL;
    me.config.min_workers = 0;
    OK(gradsync_group_local(&me.config, &alone));
    OK(load_checkpoint(alone));
    gradsync_group_destroy(alone);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static gradsync_status exchange_and_update(bool reads_result) {
    tensor sources[WEIGHTS] = {own.input, own.data[SEEN]};
    gradsync_result result = {.struct_size = sizeof result};
    gradsync_status status = GRADSYNC_OK;
    for (size_t id = 0; id < WEIGHTS && status == GRADSYNC_OK; id++) {
        copy_tensor(own.net.tensors[id], sources[id], me.stream);
        status = gradsync_reducer_ready(own.net.reducer, id, 1, me.stream);
    }
    if (status == GRADSYNC_OK)
        status = gradsync_reducer_finish(own.net.reducer, me.stream);
    if (status == GRADSYNC_OK && reads_result)
        status = gradsync_reducer_result(own.net.reducer, &result);
    for (size_t id = 0; id < WEIGHTS && status == GRADSYNC_OK; id++)
        update(own.weights[id], own.net, id);
    return status;
}

/* If this fails, so does the next call. */
static void queue_step(void) {
    (void)exchange_and_update(false);
}

static gradsync_status take_inner_step(void) {
    tensor gradients[WEIGHTS] = {own.input, own.data[SEEN]};
    for (size_t id = 0; id < WEIGHTS; id++)
        me.memory->guarded_update(own.weights[id].data, gradients[id].data, gradients[id].count,
                                  own.always, me.stream);
    return gradsync_reducer_finish(own.net.reducer, me.stream);
}

static gradsync_status take_step(void) {
    gradsync_result result = {.struct_size = sizeof result};
    bool reads_result = own.job->seed % 2;
    sleep_for(0.02 + atomic_exchange(&own.job->delay_s[me.rank], 0));
    CHECK(own.step < MAX_TRAINED_STEPS);
    copy_tensor(own.input, slice(own.data[SUMS], (size_t)own.step++, SOAK_WIDTH), me.stream);
    if (own.kind->is_local_sgd)
        return take_inner_step();
    if (!own.graph)
        return exchange_and_update(reads_result);
    own.kind->graphs->launch(own.graph);
    return reads_result ? gradsync_reducer_result(own.net.reducer, &result) : GRADSYNC_OK;
}

void count_audit(soak_job *of) {
    int ranks = gradsync_num_workers(me.group);
    CHECK(ranks >= SOAK_MIN_WORKERS);
    of->has_state[me.rank] = true;
    of->audits++;
    of->full_audits += ranks == SOAK_RANKS;
}

/* Every rank has completed this step, so no later generation can end on it again, unless it has
 * loaded a checkpoint. A second entry that differs is thus from a second group. */
static void audit(void) {
    int ranks = gradsync_num_workers(me.group);
    uint64_t group = own.recovery.generation << 8 | (uint64_t)ranks, entry = 0;
    check_weights_and_counter();
    CHECK_THAT(atomic_compare_exchange_strong(&own.job->groups[own.step], &entry, group) ||
                   entry == group || own.kind->loads,
               "another group has trained step %d", (int)own.step);
    count_audit(own.job);
}

static gradsync_status train_until_the_end(void) {
    gradsync_status status = GRADSYNC_OK;
    for (double votes = 0; status == GRADSYNC_OK && votes < SOAK_RANKS;) {
        for (int i = 0; i < STEPS_PER_AUDIT && status == GRADSYNC_OK; i++)
            status = take_step();
        votes = own.job->must_end;
        if (status == GRADSYNC_OK)
            status = gradsync_all_reduce_scalars(me.group, &votes, 1, GRADSYNC_SUM);
        if (status == GRADSYNC_OK)
            audit();
        if (status == GRADSYNC_OK && own.kind->saves)
            status = save_or_go_back();
    }
    CHECK_THAT(!status || gradsync_is_failure(status), "refused: %s", gradsync_last_error());
    return status;
}

/* ---- The program ----------------------------------------------------------------------------- */

static void start_slowly(uint64_t stage) {
    uint64_t draw = mix(mix(own.job->seed, stage), (uint64_t)me.restarts * SOAK_RANKS + me.rank);
    if (own.kind->has_slow_starts && draw % 4 == 0)
        sleep_for(SOAK_TIMEOUT_S * (double)(draw / 4 % 16) / 8);
}

/* Only a job that loads may lose its state. It then starts again from its checkpoint. */
static void give_up_unless_ok(gradsync_status status) {
    if (status == GRADSYNC_OK || !own.kind->loads || !gradsync_is_failure(status)) {
        OK(status);
        return;
    }
    own.job->has_state[me.rank] = false;
    own.job->has_given_up[me.rank] = true;
    lose_rank(SIGKILL, 0);
}

static void set_up(void) {
    static const char *const names[] = {"sums", "seen"};
    static const size_t sizes[] = {SOAK_WIDTH, 3};
    bool is_local = own.kind->is_local_sgd;
    own.net = DRAFT(CONFIG(.op = is_local ? GRADSYNC_AVERAGE : GRADSYNC_SUM,
                           .sync_every = is_local ? 3 : 1, .measure_norm = !is_local,
                           .bucket_bytes = 4096, .in_place_bytes = 1024),
                    F32(SOAK_WIDTH), F32(3));
    for (size_t id = 0; id < WEIGHTS; id++) {
        own.weights[id] = is_local ? own.net.tensors[id] : new_tensor(GRADSYNC_F32, sizes[id]);
        fill(own.weights[id], me.rank || me.restarts ? 77 : 0);
        own.data[id] = new_tensor(GRADSYNC_F32, id == SUMS ? SOAK_DATA : sizes[id]);
        own.state[id] = state_tensor(names[id], own.weights[id]);
    }
    own.state[POSITIONS] = state_tensor("positions", (tensor){&own.positions, 2, GRADSYNC_I64});
    own.state[POSITIONS].on_host = true;
    own.input = new_tensor(GRADSYNC_F32, SOAK_WIDTH);
    own.always = allocate(sizeof *own.always);
    me.memory->upload(own.always, &(gradsync_verdict){.apply = 1, .scale = 1}, sizeof *own.always,
                      me.stream);
    own.recovery.struct_size = sizeof own.recovery;
}

void prepare_to_join(const soak_kind *kind) {
    if (kind->machines)
        move_to_machine(machine_of(kind, me.rank));
    if (kind->machines == 2)
        setenv("GRADSYNC_WITNESS", ".", true);
    me.config.min_workers = SOAK_MIN_WORKERS;
}

static void start(void) {
    prepare_to_join(own.kind);
    if (own.kind->loads)
        me.config.timeout_s = 8;
    start_slowly(1);
    give_up_unless_ok(join());
    start_slowly(2);
    set_up();
    give_up_unless_ok(gradsync_reducer_commit(own.net.reducer));
    if (own.kind->loads && access(path, F_OK) == 0)
        give_up_unless_ok(load_checkpoint(me.group));
    start_slowly(3);
}

void train_through_faults(void) {
    own.job = (soak_job *)me.input;
    own.kind = &own.job->kind;
    start();
    for (bool ends = false; !ends;) {
        gradsync_status status;
        /* A rank that is cut off, or waits for others to return, keeps trying. */
        do
            status = gradsync_group_recover(me.group, own.state, STATE, me.stream, &own.recovery);
        while (status == GRADSYNC_ERR_TIMEOUT && !own.job->must_end);
        if (status != GRADSYNC_OK && own.job->must_end)
            break;
        give_up_unless_ok(status);
        OK(gradsync_set_timeout(me.group, SOAK_TIMEOUT_S));
        check_weights_and_counter();
        deal_samples();
        const graph_calls *graphs = own.kind->graphs;
        if (graphs)
            own.graph = graphs->capture(queue_step);
        /* A rank that misses the last vote finds the others gone. */
        ends = train_until_the_end() == GRADSYNC_OK || own.job->must_end;
        if (graphs && own.graph)
            graphs->destroy(own.graph);
    }
    if (own.kind->saves)
        check_last_checkpoint();
}
