/* Whom the ranks that recover wait for, and whom they leave out. */
#include "harness/suite.h"
#include "harness/trainer.h"

/* Rank 0 is at work of its own for longer than the timeout. With two ranks, the one that waits is
 * no majority either, but that is not the cause. */
RANK_TEST(elections, a_rank_that_answers_is_named_and_never_left_out, .ranks = {2, 3},
          .joins_itself = true) {
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    meet();
    OK(gradsync_set_timeout(me.group, plus_connecting(1)));
    if (me.rank != 0) {
        FAILS(train_step(&own), GRADSYNC_ERR_TIMEOUT, "rank 0");
        FAILS(recover_trainer(&own), GRADSYNC_ERR_TIMEOUT, "rank 0", "is running");
    }
    meet();
    await_failure();
    OK(recover_trainer(&own));
    CHECK_EQ(gradsync_num_workers(me.group), me.size);
    CHECK_EQ(own.recovery.generation, 0);
}

RANK_TEST(elections, one_of_two_ranks_on_a_machine_may_freeze, .ranks = {2}, .joins_itself = true) {
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    meet();
    if (me.rank == 0)
        lose_rank(SIGSTOP, 0);
    OK(gradsync_set_timeout(me.group, plus_connecting(0.5)));
    BREAKS(train_step(&own), "rank 0");
    OK(recover_trainer(&own));
    CHECK_EQ(gradsync_num_workers(me.group), 1);
}
