/* Forming groups on one machine. */
#include "job.h"
#include "mocks.h"

#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    NOBODY = 65534
};

static uint16_t port;

static gradsync_status join_as(int rank, int size, gs_control **control) {
    set_variables("RANK=%d WORLD_SIZE=%d LOCAL_RANK=%d MASTER_ADDR=node0 MASTER_PORT=%d", rank,
                  size, rank, port);
    return join_from_env(the_job.timeout_s, control);
}

static gradsync_status join_by_hand(int index, gs_control **control) {
    return join_as(index, the_job.size, control);
}

static void choose_port(void) {
    port = gs_free_port(true);
    mock.addresses = "127.0.1.1";
}

TestSuite(joining, .init = choose_port);

Test(joining, five_variables_need_no_token_and_no_tcp_port) {
    job_prepare((job){.size = 3, .join = join_by_hand});
    job_spawn(2);
    job_spawn(0);
    gs_sleep(0.1);
    cr_expect_eq(connect_to("127.0.0.1", port), -1);
    cr_expect_geq(listen_at("127.0.0.1", &port), 0);
    job_spawn(1);
    job_finish();
    expect_success();
    gs_rank_info place = outcome_of(2)->rank_info;
    cr_expect(place.rank == 2 && place.size == 3 && place.local_rank == 2 && place.machines == 1);
}

Test(joining, a_rank_that_never_starts_is_named) {
    job_prepare((job){.size = 3, .timeout_s = 0.5});
    job_spawn(0);
    job_spawn(1);
    job_finish();
    expect_shared_failure(2, GRADSYNC_ERR_TIMEOUT, 1.5, "rank 2, which has not joined");
    job_prepare((job){.size = 2, .timeout_s = 0.2});
    job_spawn(1);
    job_finish();
    expect_shared_failure(0, GRADSYNC_ERR_TIMEOUT, 1.2, "rank 0, which has not appeared");
    cr_expect_eq(count_in(outcome_of(1)->log, "still waiting for rank 0"), 1);
}

static int duplicate_rank;

static gradsync_status join_late_after_duplicates(int index, gs_control **control) {
    static const int ranks[2][4] = {{0, 0, 1, 2}, {0, 1, 1, 2}};
    gs_sleep(index == 3 ? 0.2 : 0);
    return join_as(ranks[duplicate_rank][index], the_job.size, control);
}

Test(joining, two_claims_to_a_rank_are_told_even_to_latecomers) {
    job_run((job){.size = 4, .join = join_late_after_duplicates});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 3, "two processes claim rank 0|MASTER_PORT");
    duplicate_rank = 1;
    job_run((job){.size = 4, .join = join_late_after_duplicates});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 3, "two processes claim rank 1");
}

static gradsync_status join_with_other_size(int index, gs_control **control) {
    return join_as(index, index == 1 ? 2 : 3, control);
}

Test(joining, sizes_must_agree) {
    job_run((job){.size = 3, .join = join_with_other_size});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 3, "rank 0 has 3, but rank 1 has 2");
}

Test(joining, a_rank_that_dies_meanwhile_is_named) {
    job_prepare((job){.size = 4});
    for (int index = 0; index < 3; index++)
        job_spawn(index);
    gs_sleep(0.5);
    mark_time();
    process_kill(&the_job.processes, 2);
    job_finish();
    for (int index = 0; index < 2; index++)
        expect_failure(index, GRADSYNC_ERR_PEER, 3, "rank 2 |died");
}

static int count_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    REQUIRE(directory);
    int count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static int short_rank, failing_allocation;

static gradsync_status join_short_of_memory(int index, gs_control **control) {
    int before = count_descriptors();
    mock.allocations = 0;
    mock.failing_allocation = index == short_rank ? failing_allocation : 0;
    gradsync_status status = join_from_id(&the_job.id, index, the_job.size, 20, control);
    REQUIRE(status == GRADSYNC_OK || (!*control && count_descriptors() == before));
    return status;
}

Test(joining, each_failed_allocation_is_named_on_every_rank) {
    for (short_rank = 0; short_rank < 2; short_rank++) {
        for (failing_allocation = 1;; failing_allocation++) {
            job_run((job){.size = 3, .join = join_short_of_memory});
            if (outcome_of(short_rank)->status == GRADSYNC_OK)
                break;
            expect_shared_failure(short_rank, GRADSYNC_ERR_PEER, 3,
                                  short_rank ? "rank 1: |memory" : "rank 0: |memory");
            cr_expect_geq(outcome_of(short_rank)->status, GRADSYNC_ERR_MEMORY);
        }
        expect_success();
        cr_expect_gt(failing_allocation, 5);
    }
}

static gradsync_status form_more_groups(gs_control *first, int rank) {
    int before = count_descriptors();
    for (int round = 0; round < 10; round++) {
        gs_control *next;
        gradsync_status status = join_from_env(20, &next);
        REQUIRE(status == GRADSYNC_OK);
        if (rank == round % 3)
            gs_control_fail(next, GRADSYNC_ERR_ABORTED, "round %d", round);
        REQUIRE(gs_control_barrier(next) == GRADSYNC_ERR_ABORTED);
        gs_control_destroy(next);
    }
    GS_TRY(gs_control_barrier(first));
    REQUIRE(count_descriptors() <= before);
    return GRADSYNC_OK;
}

Test(joining, groups_can_stand_side_by_side_and_follow_failed_ones) {
    job_run((job){.size = 3, .join = join_by_hand, .body = form_more_groups});
    expect_success();
}

static gradsync_status join_again_after_a_wrong_size(int index, gs_control **control) {
    /* Rank 1 is back before rank 2 has heard of the first failure. */
    if (index == 2) {
        await_stage(1);
        gs_sleep(0.1);
    }
    REQUIRE(join_with_other_size(index, control) == GRADSYNC_ERR_MISMATCH);
    reach_stage(1);
    return join_by_hand(index, control);
}

Test(joining, can_be_tried_again_at_once) {
    job_run((job){.size = 3, .join = join_again_after_a_wrong_size});
    expect_success();
}

static struct rlimit file_limit;

static gradsync_status join_with_few_files(int index, gs_control **control) {
    struct rlimit limit = file_limit;
    rlim_t in_use = (rlim_t)count_descriptors();
    limit.rlim_cur += in_use;
    limit.rlim_max += in_use;
    REQUIRE(index != 0 || setrlimit(RLIMIT_NOFILE, &limit) == 0);
    return join_by_hand(index, control);
}

Test(joining, a_low_descriptor_limit_is_raised_or_named) {
    file_limit = (struct rlimit){4, 20};
    job_run((job){.size = 12, .join = join_with_few_files});
    expect_success();
    file_limit = (struct rlimit){8, 8};
    job_run((job){.size = 12, .timeout_s = 2, .join = join_with_few_files});
    expect_failure(0, GRADSYNC_ERR_SYSTEM, 3, "ulimit -n");
    for (int index = 1; index < 12; index++)
        cr_expect(gs_is_failure(outcome_of(index)->status));
}

Test(joining, bad_ids_ranks_and_sizes_are_refused_at_once) {
    gradsync_id id, damaged = {0};
    gs_control *control;
    cr_assert_eq(gs_id_create(true, &id), GRADSYNC_OK);
    cr_expect_eq(join_from_id(&damaged, 0, 2, 60, &control), GRADSYNC_ERR_ARGUMENT);
    cr_expect_eq(join_from_id(&id, 2, 2, 60, &control), GRADSYNC_ERR_ARGUMENT);
    cr_expect_eq(join_from_id(&id, -1, 2, 60, &control), GRADSYNC_ERR_ARGUMENT);
    cr_expect_eq(join_from_id(&id, 0, GRADSYNC_MAX_RANKS + 1, 60, &control), GRADSYNC_ERR_ARGUMENT);
    mock.machine = 1;
    cr_expect_eq(join_from_id(&id, 1, 2, 60, &control), GRADSYNC_ERR_ARGUMENT);
    expect_text(gradsync_last_error(), "rank 1 must run on the machine");
}

/* Takes up, as another user, the address of the test's own job. */
static int open_as_other_user(struct sockaddr_un *address, socklen_t *size) {
    gs_id id;
    REQUIRE(gs_id_decode(&the_job.id, &id));
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "gradsync-%u-%016" PRIx64,
                 geteuid(), gs_local_name(&id.secret, id.machine));
    *size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    REQUIRE(setuid(NOBODY) == 0);
    return socket(AF_UNIX, SOCK_STREAM, 0);
}

static gradsync_status join_after_another_user(int index, gs_control **control) {
    if (index == 1)
        await_end_of(2);
    if (index < 2)
        return join_from_id(&the_job.id, index, 2, 20, control);
    struct sockaddr_un address;
    socklen_t size;
    int stranger = open_as_other_user(&address, &size);
    for (int tries = 0; connect(stranger, (struct sockaddr *)&address, size); gs_sleep(0.01))
        REQUIRE(++tries < 1000);
    char byte;
    REQUIRE(read(stranger, &byte, 1) == 0);
    return GRADSYNC_OK;
}

static gradsync_status join_where_another_user_listens(int index, gs_control **control) {
    if (index < 2) {
        await_stage(1);
        return join_from_id(&the_job.id, index, 2, 0.2, control);
    }
    struct sockaddr_un address;
    socklen_t size;
    int stranger = open_as_other_user(&address, &size);
    REQUIRE(!bind(stranger, (struct sockaddr *)&address, size) && !listen(stranger, 128));
    reach_stage(1);
    gs_sleep(1);
    return GRADSYNC_OK;
}

Test(joining, another_user_is_neither_admitted_nor_trusted) {
    if (geteuid() != 0)
        cr_skip_test("changing the user needs root");
    job_run((job){.size = 3, .join = join_after_another_user});
    expect_success();
    job_run((job){.size = 3, .join = join_where_another_user_listens});
    expect_failure(0, GRADSYNC_ERR_SYSTEM, 3, "another user's process");
    expect_failure(1, GRADSYNC_ERR_TIMEOUT, 3, "another user's process");
}
