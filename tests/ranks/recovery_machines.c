/* Chosen faults between machines. */
#include "harness/trainer.h"
#include "machines.h"

#include <stdlib.h>

static bool cut_off_rank_0_of(int ranks) {
    bool is_cut = await_announced(ranks) && set_link(0, false);
    announce_to_ranks();
    return is_cut;
}

static bool cut_off_rank_0(void) {
    return cut_off_rank_0_of(3);
}

static void train_on_the_larger_side(void) {
    move_to_machine(me.rank);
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

Test(gpusim_machines, only_the_majority_goes_on) {
    pass_on_machines(
        (job){.run = train_on_the_larger_side, .ranks = {3}, .supervise = cut_off_rank_0});
}

static bool cut_the_only_link(void) {
    return cut_off_rank_0_of(2);
}

/* Before the first recovery only rank 0 has the state, and it comes to the witness last. */
static void break_a_tie(void) {
    move_to_machine(me.rank);
    setenv("GRADSYNC_WITNESS", me.input, true);
    trainer own = start_trainer(1, true);
    announce();
    await_announcements(3);
    OK(gradsync_set_timeout(me.group, 1));
    BREAKS(gradsync_barrier(me.group), me.rank == 0 ? "rank 1" : "rank 0");
    OK(gradsync_set_timeout(me.group, 6));
    meet();
    if (me.rank == 1) {
        FAILS(recover_trainer(&own), GRADSYNC_ERR_TIMEOUT, "which the witness has chosen");
        return;
    }
    sleep_for(0.3);
    OK(recover_trainer(&own));
    train_until(&own, 2);
}

Test(gpusim_machines, the_half_with_the_state_wins_a_tie) {
    char witness[] = "/tmp/gradsync-witness-XXXXXX";
    cr_assert(mkdtemp(witness));
    pass_on_machines(
        (job){.run = break_a_tie, .ranks = {2}, .input = witness, .supervise = cut_the_only_link});
    remove_tree(witness);
}

static bool replace_rank_0(void) {
    if (!await_announced(1))
        return false;
    restart_rank(0);
    return true;
}

/* The survivor cannot tell a death from a partition, and the replacement has no address to ask. */
static void wait_for_the_other_machine(void) {
    move_to_machine(me.rank);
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

Test(gpusim_machines, a_replacement_is_found_and_breaks_the_tie) {
    pass_on_machines(
        (job){.run = wait_for_the_other_machine, .ranks = {2}, .supervise = replace_rank_0});
}
