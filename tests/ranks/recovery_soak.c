/* Jobs whose ranks are killed, stopped, replaced and cut off at random moments, also while they
 * recover. None may hang, diverge, apply an update twice, or split into two groups that train. */
#include "harness/suite.h"
#include "harness/trainer.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    RANKS = 4,
    MIN_WORKERS = 2,
    MACHINES = 3,
    STEPS_PER_AUDIT = 2
};

static const double timeout_s = 1;
static const int machine_of[RANKS] = {0, 1, 2, 2};

typedef struct ledger {
    _Atomic uint64_t entries[MAX_TRAINED_STEPS + 1]; /* by step: a hash of the group and weights */
    atomic_bool has_state[RANKS]; /* the rank has been audited since it was last disturbed */
    atomic_int full_audits;       /* in which all ranks took part */
    atomic_bool must_end;
} ledger;

static ledger *shared;
static uint64_t seed;
static int num_faults;
static bool has_machines;
static int machines[MACHINES]; /* network namespaces */

/* ---- The ranks ------------------------------------------------------------------------------- */

/* Every rank has completed this step, so no later generation can end on it again. A second entry
 * that differs is thus from a replica that has diverged, or from a second group. */
static void audit(const trainer *own) {
    struct {
        uint64_t generation;
        int size, lost_steps;
        float blend[4];
    } facts = {
        own->recovery.generation, gradsync_num_workers(me.group), count_lost_steps(own), {0}};
    tensor blend = own->weights[BLEND];
    me.memory->download(facts.blend, blend.data, bytes_of(blend), me.stream);
    uint64_t hash = 1, entry = 0, step = state_of(own->net).current_step;
    for (size_t at = 0; at < sizeof facts; at++)
        hash = (hash * 1099511628211U + ((unsigned char *)&facts)[at]) | 1U << 31;
    CHECK_THAT(atomic_compare_exchange_strong(&shared->entries[step], &entry, hash) ||
                   entry == hash,
               "another rank has another group or other weights at step %d", (int)step);
    CHECK(facts.size >= MIN_WORKERS);
    shared->has_state[me.rank] = true;
    shared->full_audits += facts.size == RANKS;
}

static gradsync_status train_and_audit(trainer *own, bool *ends) {
    gradsync_status status = GRADSYNC_OK;
    for (int i = 0; i < STEPS_PER_AUDIT && status == GRADSYNC_OK; i++) {
        sleep_for(0.02);
        status = train_step(own);
    }
    double votes = shared->must_end;
    if (status == GRADSYNC_OK)
        status = gradsync_all_reduce_scalars(me.group, &votes, 1, GRADSYNC_SUM);
    if (status == GRADSYNC_OK)
        audit(own);
    *ends = status == GRADSYNC_OK && votes == RANKS;
    return status;
}

static void move_to_machine(void) {
    CHECK(setns(machines[machine_of[me.rank]], CLONE_NEWNET) == 0);
    setenv("MASTER_ADDR", "198.51.100.10", true);
    setenv("GRADSYNC_TOKEN", "soak", true);
    setenv("NCCL_SOCKET_IFNAME", "eth0", true);
    unsetenv("LOCAL_WORLD_SIZE");
}

static void train_through_faults(void) {
    if (has_machines)
        move_to_machine();
    trainer own = start_trainer(MIN_WORKERS, seed % 2);
    int lost_before = me.restarts ? MAX_TRAINED_STEPS : 0;
    for (bool ends = false; !ends;) {
        gradsync_status status;
        /* A rank that is cut off, or waits for others to return, keeps trying. */
        while ((status = recover_trainer(&own)) == GRADSYNC_ERR_TIMEOUT && !shared->must_end)
            continue;
        if (status != GRADSYNC_OK && shared->must_end)
            return;
        OK(status);
        (void)gradsync_set_timeout(me.group, timeout_s);
        /* A newcomer has missed some of the recoveries. */
        int lost = count_lost_steps(&own);
        CHECK(own.recovery.joined > 0 || lost <= lost_before + 1);
        lost_before = lost;
        while (!ends && train_and_audit(&own, &ends) == GRADSYNC_OK)
            continue;
        /* A rank that misses the last vote finds the others gone. */
        ends |= shared->must_end;
    }
}

/* ---- The parent ------------------------------------------------------------------------------ */

static uint64_t random_state;

static unsigned draw(unsigned bound) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)(random_state >> 33) % bound;
}

/* Short pauses are the likeliest, so that faults often strike during a recovery. */
static void pause_at_random(void) {
    sleep_for(0.0005 * (1 << draw(10)) * (1 + draw(100) / 100.0));
}

static bool await_full_group(void) {
    for (int wanted = shared->full_audits + 2 * RANKS; shared->full_audits < wanted;
         sleep_for(0.01))
        if (!ranks_are_running())
            return false;
    return true;
}

static bool others_have_state(int rank) {
    int others = 0;
    for (int other = 0; other < RANKS; other++)
        others += other != rank && shared->has_state[other];
    return others >= 2;
}

__attribute__((format(printf, 1, 2))) static bool run_ip(const char *format, ...) {
    char command[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    return system(command) == 0; /* NOLINT(cert-env33-c): the commands are this file's own */
}

static bool partition(void) {
    int machine = (int)draw(MACHINES);
    bool is_cut = run_ip("ip link set link%d nomaster", machine);
    pause_at_random();
    sleep_for(draw(4) * timeout_s);
    return is_cut && run_ip("ip link set link%d master fabric", machine);
}

/* A job cannot survive the loss of all its state, nor of most of its machines. So a kill waits
 * until other ranks are known to be whole. A long stop can get any rank excluded. */
static bool inject_fault(void) {
    int rank = (int)draw(RANKS);
    unsigned kind = draw(has_machines ? 6 : 4);
    if (kind < 3) {
        if ((has_machines || !others_have_state(rank)) && !await_full_group())
            return false;
        pause_at_random();
        kill_rank(rank);
        shared->has_state[rank] = false;
        pause_at_random();
        restart_rank(rank);
        return true;
    }
    pause_at_random();
    if (kind > 3)
        return partition();
    stop_rank(rank);
    shared->has_state[rank] = false;
    pause_at_random();
    sleep_for(draw(3) * timeout_s);
    continue_rank(rank);
    return true;
}

static bool inject_faults(void) {
    random_state = seed;
    bool goes_on = await_full_group();
    for (int fault = 0; goes_on && fault < num_faults; fault++)
        goes_on = inject_fault();
    goes_on = goes_on && await_full_group();
    shared->must_end = true;
    return goes_on;
}

static job_end run_soak_job(void) {
    shared = shared_memory(sizeof *shared);
    return run_job((job){.run = train_through_faults,
                         .ranks = {RANKS},
                         .joins_itself = true,
                         .schedule = (unsigned)seed,
                         .supervise = inject_faults})
        .end;
}

/* Each machine is a namespace with a link to a bridge, which is in a namespace of its own. */
static bool make_machines(void) {
    if (unshare(CLONE_NEWNET) || !run_ip("ip link add fabric up type bridge && ip link set lo up"))
        return false;
    int centre = open("/proc/self/ns/net", O_RDONLY);
    for (int machine = 0; machine < MACHINES; machine++) {
        if (unshare(CLONE_NEWNET) ||
            (machines[machine] = open("/proc/self/ns/net", O_RDONLY)) < 0 ||
            !run_ip("ip link add eth0 type veth peer name link%d netns /proc/%d/fd/%d", machine,
                    getpid(), centre) ||
            !run_ip("ip address add 198.51.100.1%d/24 dev eth0 && ip link set eth0 up && "
                    "ip link set lo up",
                    machine) ||
            setns(centre, CLONE_NEWNET) || !run_ip("ip link set link%d up master fabric", machine))
            return false;
    }
    return true;
}

static void await_job(pid_t parent_of_ranks) {
    int status = 0;
    cr_assert(waitpid(parent_of_ranks, &status, 0) == parent_of_ranks && WIFEXITED(status));
    if (WEXITSTATUS(status) == JOB_SKIPPED)
        cr_skip_test("network namespaces need root and iproute2");
    cr_assert(WEXITSTATUS(status) == JOB_PASSED, "GRADSYNC_TEST_SEED=%d fails", (int)seed);
}

static void soak(uint64_t first_seed, int jobs, int faults, bool on_machines) {
    const char *given = getenv("GRADSYNC_TEST_SEED");
    num_faults = faults;
    has_machines = on_machines;
    for (int i = 0; i < (given ? 1 : jobs); i++) {
        seed = given ? strtoull(given, NULL, 10) : first_seed + (uint64_t)i;
        pid_t parent_of_ranks = fork();
        if (parent_of_ranks == 0)
            _exit(!has_machines || make_machines() ? (int)run_soak_job() : JOB_SKIPPED);
        await_job(parent_of_ranks);
    }
}

Test(recovery_soak, on_one_machine) {
    soak(1, 2, 4, false);
}

Test(gpusim_recovery_soak, with_partitions) {
    soak(3, 1, 3, true);
}

Test(slow_recovery_soak, on_one_machine) {
    soak(1000, 200, 6, false);
}

Test(slow_gpusim_recovery_soak, with_partitions) {
    soak(2000, 200, 4, true);
}

/* ---- Chosen faults between machines ---------------------------------------------------------- */

static void pass_on_machines(void (*run)(void), int ranks, bool (*supervise)(void)) {
    job plan = {.run = run, .ranks = {ranks}, .joins_itself = true, .supervise = supervise};
    pid_t parent_of_ranks = fork();
    if (parent_of_ranks == 0)
        _exit(make_machines() ? (int)run_job(plan).end : JOB_SKIPPED);
    await_job(parent_of_ranks);
}

static bool cut_off_rank_0(void) {
    bool is_cut = await_announced(3) && run_ip("ip link set link0 nomaster");
    announce_to_ranks();
    return is_cut;
}

static void train_on_the_larger_side(void) {
    move_to_machine();
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    announce();
    await_announcements(4);
    OK(gradsync_set_timeout(me.group, me.rank == 0 ? 1 : 3));
    BREAKS(train_step(&own), me.rank == 0 ? "rank 1|ranks 1" : "rank 0");
    if (me.rank == 0) {
        FAILS(recover_trainer(&own), GRADSYNC_ERR_TIMEOUT, "majority", "1 of the group's 3");
        return;
    }
    train_until(&own, 4);
    CHECK_EQ(gradsync_num_workers(me.group), 2);
    CHECK_EQ(count_lost_steps(&own), 0);
}

Test(gpusim_recovery_soak, only_the_majority_goes_on) {
    pass_on_machines(train_on_the_larger_side, 3, cut_off_rank_0);
}

static bool replace_rank_0(void) {
    if (!await_announced(1))
        return false;
    restart_rank(0);
    return true;
}

/* The survivor cannot tell a death from a partition, and the replacement has no address to ask. */
static void wait_for_the_other_machine(void) {
    move_to_machine();
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    if (!me.restarts) {
        train_until(&own, 2);
        meet();
        if (me.rank == 0)
            lose_rank(SIGKILL, 0);
        await_failure();
        announce();
        OK(recover_trainer(&own));
    }
    while (gradsync_num_workers(me.group) == 1 && await_failure() == GRADSYNC_ERR_JOINED)
        OK(recover_trainer(&own));
    train_until(&own, 4);
    CHECK_EQ(gradsync_rank(me.group), me.rank);
    CHECK_EQ(count_lost_steps(&own), 0);
}

Test(gpusim_recovery_soak, a_replacement_is_found_and_breaks_the_tie) {
    pass_on_machines(wait_for_the_other_machine, 2, replace_rank_0);
}
