/* Jobs whose ranks are killed, stopped, slowed, replaced and cut off at random moments, also while
 * they recover. None may hang, lose or repeat an update, or split into two groups that train. */
#include "recovery_soak.h"

#include "machines.h"

#include <sys/wait.h>
#include <unistd.h>

enum {
    FAULTS = 5,
    /* The jobs mostly wait. */
    JOBS_AT_ONCE = 4
};

static soak_job *shared;

/* ---- Faults ---------------------------------------------------------------------------------- */

static uint64_t random_state;

static unsigned draw(unsigned bound) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)(random_state >> 33) % bound;
}

/* Short pauses are the likeliest, so that faults often strike during a recovery. */
static void pause_at_random(void) {
    sleep_for(0.0005 * (1 << draw(10)) * (1 + draw(100) / 100.0));
}

/* Meanwhile it replaces the ranks that have given up, as a launcher would. */
static bool await_audits(const atomic_int *audits) {
    for (int wanted = *audits + 2 * SOAK_RANKS; *audits < wanted; sleep_for(0.01)) {
        if (!ranks_are_running())
            return false;
        for (int rank = 0; rank < SOAK_RANKS; rank++)
            if (atomic_exchange(&shared->has_given_up[rank], false))
                restart_rank(rank);
    }
    return true;
}

static bool await_full_group(void) {
    return await_audits(&shared->full_audits);
}

static bool others_have_state(int rank) {
    int others = 0;
    for (int other = 0; other < SOAK_RANKS; other++)
        others += other != rank && shared->has_state[other];
    return others >= 2;
}

static void kill_ranks(int first, int count) {
    for (int rank = first; rank < first + count; rank++) {
        kill_rank(rank);
        shared->has_state[rank] = shared->has_given_up[rank] = false;
    }
}

static void restart_ranks(int first, int count) {
    for (int rank = first; rank < first + count; rank++) {
        pause_at_random();
        restart_rank(rank);
    }
}

/* A job cannot survive the loss of all its state, nor of most of its machines. So a kill waits
 * until other ranks are known to be whole. */
static bool kill_one(int rank) {
    if ((shared->kind.machines || !others_have_state(rank)) && !await_full_group())
        return false;
    pause_at_random();
    kill_ranks(rank, 1);
    restart_ranks(rank, 1);
    return true;
}

/* A long stop can get any rank excluded. */
static bool stop_one(int rank) {
    pause_at_random();
    stop_rank(rank);
    shared->has_state[rank] = false;
    pause_at_random();
    sleep_for(draw(3) * SOAK_TIMEOUT_S);
    continue_rank(rank);
    return true;
}

static bool slow_one_down(int rank) {
    shared->delay_s[rank] = SOAK_TIMEOUT_S * (1 + draw(6)) / 2;
    pause_at_random();
    return draw(2) || await_full_group();
}

static bool kill_all(int rank) {
    (void)rank;
    pause_at_random();
    kill_ranks(0, SOAK_RANKS);
    restart_ranks(0, SOAK_RANKS);
    return true;
}

static bool cut_off(int rank) {
    int machine = machine_of(&shared->kind, rank);
    pause_at_random();
    bool is_cut = set_link(machine, false);
    pause_at_random();
    sleep_for(draw(4) * SOAK_TIMEOUT_S);
    return is_cut && set_link(machine, true);
}

/* The other machine must train on by itself before this one comes back. */
static bool lose_power(int rank) {
    int machine = machine_of(&shared->kind, rank);
    if (!await_full_group())
        return false;
    pause_at_random();
    shared->is_without_power = true;
    bool is_cut = set_link(machine, false);
    kill_ranks(2 * machine, 2);
    if (!is_cut || !await_audits(&shared->audits) || !set_link(machine, true))
        return false;
    shared->is_without_power = false;
    restart_ranks(2 * machine, 2);
    return true;
}

static bool inject_faults(void) {
    const soak_kind *kind = &shared->kind;
    bool (*faults[8])(int rank) = {kill_one, kill_one, kill_one, stop_one};
    unsigned count = 4;
    for (int weight = 0; weight < 2; weight++) {
        if (kind->machines)
            faults[count++] = cut_off;
        if (kind->machines == 2)
            faults[count++] = lose_power;
        if (kind->has_slow_ranks)
            faults[count++] = slow_one_down;
    }
    if (kind->loads)
        faults[count++] = kill_all;
    random_state = shared->seed;
    bool goes_on = await_full_group();
    for (int fault = 0; goes_on && fault < FAULTS; fault++) {
        int rank = (int)draw(SOAK_RANKS);
        goes_on = faults[draw(count)](rank);
    }
    if (goes_on && kind->is_sharded && kind->machines == 2)
        goes_on = lose_power((int)draw(SOAK_RANKS));
    goes_on = goes_on && await_full_group();
    shared->must_end = true;
    return goes_on;
}

/* ---- Jobs ------------------------------------------------------------------------------------ */

static job_end run_soak_job(soak_kind kind, uint64_t seed) {
    char directory[] = "/tmp/gradsync-soak-XXXXXX";
    if (kind.machines && !make_machines())
        return JOB_SKIPPED;
    CHECK(mkdtemp(directory) && chdir(directory) == 0);
    shared = shared_memory(sizeof *shared);
    shared->kind = kind;
    shared->seed = seed;
    job_outcome outcome =
        run_job((job){.run = kind.is_sharded ? train_shards_through_faults : train_through_faults,
                      .ranks = {SOAK_RANKS},
                      .input = shared,
                      .joins_itself = true,
                      .schedule = (unsigned)seed,
                      .supervise = inject_faults});
    if (outcome.end == JOB_FAILED)
        fprintf(stderr, "GRADSYNC_TEST_SEED=%d fails\n", (int)seed);
    remove_tree(directory);
    return outcome.end;
}

void soak(soak_kind kind, uint64_t first_seed, int jobs) {
    const char *given = getenv("GRADSYNC_TEST_SEED");
    int failed = 0, skipped = 0;
    if (given) {
        first_seed = strtoull(given, NULL, 10);
        jobs = 1;
    }
    for (int started = 0, ended = 0; ended < jobs; ended++) {
        for (; started < jobs && started - ended < JOBS_AT_ONCE; started++)
            if (fork() == 0)
                _exit((int)run_soak_job(kind, first_seed + (uint64_t)started));
        int status = 0;
        cr_assert(wait(&status) > 0 && WIFEXITED(status));
        skipped += WEXITSTATUS(status) == JOB_SKIPPED;
        failed += WEXITSTATUS(status) == JOB_FAILED;
    }
    cr_assert(failed == 0, "%d of %d jobs failed; their seeds and logs are above", failed, jobs);
    if (skipped)
        cr_skip_test("network namespaces need root and iproute2");
}

/* The host backend serves one machine. */
#define SOAK(suite, name, seed, ...)                                                               \
    Test(suite, name) {                                                                            \
        soak((soak_kind){__VA_ARGS__}, seed, 1);                                                   \
    }                                                                                              \
    Test(slow_##suite, name) {                                                                     \
        soak((soak_kind){__VA_ARGS__}, (uint64_t)1000 * (seed), 200);                              \
    }

SOAK(recovery_soak, plain, 1, .machines = 0)
SOAK(recovery_soak, saves, 2, .saves = true)
SOAK(recovery_soak, loads, 3, .saves = true, .loads = true)
SOAK(recovery_soak, local_sgd, 4, .is_local_sgd = true)
SOAK(recovery_soak, slow_ranks, 5, .has_slow_ranks = true)
SOAK(recovery_soak, slow_starts, 6, .has_slow_starts = true)
SOAK(gpusim_recovery_soak, three_machines, 7, .machines = 3, .saves = true)
SOAK(gpusim_recovery_soak, two_machines, 8, .machines = 2, .saves = true)
SOAK(recovery_soak, sharded, 21, .is_sharded = true)
SOAK(gpusim_recovery_soak, sharded_on_two_machines, 22, .machines = 2, .is_sharded = true)
