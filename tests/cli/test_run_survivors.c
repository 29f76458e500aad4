/* `gradsync run --min-ranks` and `--restarts`, with shell scripts as ranks. */
#include "shell.h"

#include "bootstrap/bootstrap.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(survivors, .init = shell_enter, .fini = shell_leave);

#define AWAIT(file) "until [ -e " file " ]; do sleep 0.1; done; "
/* Rank 1 dies at its first start. Rank 0 ends once the replacement is there. */
#define REPLACED_ONCE                                                                              \
    "if [ $RANK = 0 ]; then " AWAIT(                                                               \
        "again") "exit; fi; [ -e died ] || { touch died; kill -KILL $$; }; "

Test(survivors, outlive_a_rank_and_finish_the_job) {
    write_file("rank.sh", "[ $RANK != 0 ] || kill -KILL $$; sleep 5; echo $GRADSYNC_MIN_WORKERS");
    outcome result = shell("gradsync run -n 3 --min-ranks 2 sh rank.sh");
    assert_status(result, 0);
    cr_assert_str_eq(result.out, "2\n2\n");
    assert_contains(result.err, "rank 0 was killed by signal 9");
}

Test(survivors, are_stopped_when_too_few_are_left) {
    assert_refused(
        "gradsync run -n 3 --min-ranks 2 sh -c '[ $RANK = 0 ] || exit 7; exec sleep 100'", 7,
        "needs 2 ranks, and has at most 1 left");
}

Test(survivors, too_few_that_exit_with_0_have_not_finished) {
    assert_refused("gradsync run -n 3 --min-ranks 2 sh -c '[ $RANK = 0 ] || exit 7'", 7, "needs 2");
}

Test(survivors, a_rank_that_leaves_early_has_not_finished_the_job) {
    assert_refused("gradsync run -n 2 --min-ranks 1 sh -c '[ $RANK = 0 ] || { sleep 8; exit 7; }'",
                   7, "rank 1 exited");
}

Test(survivors, a_replacement_has_the_variables_the_tag_and_the_process_group_of_its_rank) {
    write_file("rank.sh",
               "[ $RANK = 0 ] || echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_PORT $GRADSYNC_TOKEN "
               "$GRADSYNC_MIN_WORKERS $(cut -d' ' -f5 /proc/$$/stat); " REPLACED_ONCE
               "touch again");
    outcome result = shell("gradsync run -n 2 --restarts 3 --tag sh rank.sh >log && uniq -c log | "
                           "awk '{print $1, $2, $3, $4, $5, $8}'");
    assert_status(result, 0);
    cr_assert_str_eq(result.out, "2 [1] 1 1 2 2\n");
}

Test(survivors, restarts_run_out) {
    outcome result = shell("gradsync run -n 1 --restarts 2 sh -c 'echo started; exit 3'");
    assert_status(result, 3);
    cr_assert_str_eq(result.out, "started\nstarted\nstarted\n");
}

Test(survivors, no_replacement_starts_once_a_rank_has_finished) {
    write_file("rank.sh", "echo $RANK; echo $$ >pid$RANK; [ $RANK = 0 ] && exit; until [ -s pid0 "
                          "]; do sleep 0.1; done; "
                          "while kill -0 $(cat pid0) 2>/dev/null; do sleep 0.1; done; exit 3");
    outcome result = shell("gradsync run -n 2 --min-ranks 1 --restarts 2 sh rank.sh | sort");
    cr_assert_str_eq(result.out, "0\n1\n");
}

Test(survivors, a_late_replacement_does_not_hold_the_launcher) {
    write_file("rank.sh", REPLACED_ONCE "touch again; trap '' TERM; exec sleep 100");
    outcome result = shell("gradsync run -n 2 --min-ranks 1 --restarts 5 sh rank.sh");
    assert_status(result, 0);
    assert_contains(result.err, "finished without the replacement for rank 1");
}

Test(survivors, a_replacement_that_has_joined_may_outlast_the_others) {
    char name[64];
    write_file("rank.sh", REPLACED_ONCE "echo $GRADSYNC_SUPERVISOR >name; echo $$ >pid1; " AWAIT(
                              "again") "sleep 5; echo saved");
    pid_t launcher = shell_start("exec gradsync run -n 2 --min-ranks 1 --restarts 1 sh rank.sh");
    recorded_pid("pid", 1);
    FILE *file = fopen("name", "r");
    cr_assert(file && fgets(name, sizeof name, file));
    fclose(file);
    setenv(GS_SUPERVISOR_VARIABLE, name, 1);
    gs_replacement_has_joined();
    write_file("again", "");
    outcome result = shell_wait(launcher);
    assert_status(result, 0);
    cr_assert_str_eq(result.out, "saved\n");
}

Test(survivors, a_signal_to_the_whole_job_starts_no_replacement) {
    pid_t launcher = shell_start(
        "exec gradsync run -n 2 --restarts 9 sh -c 'echo $$ >pid$RANK; exec sleep 100'");
    recorded_pid("pid", 0);
    recorded_pid("pid", 1);
    kill(-launcher, SIGTERM);
    outcome result = shell_wait(launcher);
    assert_status(result, 128 + SIGTERM);
    cr_assert_null(strstr(result.err, "replacing"), "%s", result.err);
}

Test(survivors, the_ranks_of_other_machines_count) {
    outcome result =
        shell("GRADSYNC_TOKEN=s gradsync run -n 2 --nodes 2 --node-rank 1 --address ::1 "
              "--min-ranks 3 sh -c '[ $RANK = 3 ] || exit 7'");
    assert_status(result, 0);
}

Test(survivors, an_impossible_minimum_is_refused) {
    assert_refused("gradsync run -n 2 --min-ranks 3 true", 2,
                   "--min-ranks is 3, but the job has only 2");
    assert_refused("GRADSYNC_MIN_WORKERS=two gradsync run -n 2 true", 2,
                   "GRADSYNC_MIN_WORKERS is 'two'");
}
