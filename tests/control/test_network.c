/* Jobs on several machines, played by processes with different host names on loopback. */
#include "job.h"
#include "mocks.h"

#include "bootstrap/bootstrap.h"
#include "control/protocol.h"
#include "net/net.h"

#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

static uint16_t port;
static const char *variables = "GRADSYNC_TOKEN=s3cret";

/* Even ranks are on one machine, odd ranks on another. */
static void set_up_rank(int index) {
    mock.machine = index % 2;
    set_variables("RANK=%d WORLD_SIZE=%d MASTER_ADDR=head.test MASTER_PORT=%d %s", index,
                  the_job.size, port, variables);
}

static gradsync_status join_across(int index, gs_control **control) {
    set_up_rank(index);
    return join_from_env(the_job.timeout_s, control);
}

static void choose_port(void) {
    port = gs_free_port(true);
    mock.addresses = "127.0.0.1";
}

TestSuite(network, .init = choose_port);

static gradsync_status work_together(gs_control *control, int rank) {
    static char data[3000000];
    data[sizeof data - 1] = rank == 0 ? 'x' : '-';
    enter_steps(control, 1, 50000);
    GS_TRY(gs_control_broadcast(control, data, sizeof data));
    REQUIRE(data[sizeof data - 1] == 'x');
    REQUIRE(gs_control_share_descriptor(control, &(int){0}) == GRADSYNC_ERR_UNSUPPORTED);
    REQUIRE(connect_to("127.0.0.1", port) == -1);
    return gs_control_barrier(control);
}

Test(network, ranks_learn_their_machines_and_the_port_closes_once_all_have_joined) {
    job_run((job){.size = 5, .join = join_across, .body = work_together});
    expect_success();
    for (int rank = 0; rank < 5; rank++)
        cr_expect(outcome_of(rank)->rank_info.machines == 2 &&
                  outcome_of(rank)->rank_info.local_rank == rank / 2);
}

static gradsync_status join_across_by_id(int index, gs_control **control) {
    gs_id id;
    gs_address loopback;
    REQUIRE(gs_id_decode(&the_job.id, &id) && gs_address_parse("127.0.0.1", &loopback));
    id.port = port;
    gs_addresses_add(&id.addresses, &loopback.any);
    gradsync_id bytes = gs_id_encode(&id);
    mock.machine = index % 2;
    return join_from_id(&bytes, index, the_job.size, the_job.timeout_s, control);
}

Test(network, an_id_leads_there_too) {
    job_run((job){.size = 3, .join = join_across_by_id, .body = work_together});
    expect_success();
}

Test(network, ipv6_works) {
    int probe = listen_at("::1", &(uint16_t){0});
    if (probe < 0)
        cr_skip_test("this machine has no IPv6");
    close(probe);
    mock.addresses = "::1";
    job_run((job){.size = 2, .join = join_across});
    expect_success();
}

Test(network, a_silent_address_and_a_dead_one_do_not_hide_the_live_one) {
    cr_assert_geq(listen_at("127.0.0.2", &mock.silent_port), 0);
    mock.addresses = "127.0.0.2 127.0.0.3 127.0.0.1";
    job_run((job){.size = 2, .join = join_across});
    expect_success();
    mock.addresses = "127.0.0.2 127.0.0.3";
    job_run((job){.size = 2, .timeout_s = 0.7, .join = join_across});
    expect_failure(1, GRADSYNC_ERR_TIMEOUT, 1.7,
                   "\"head.test\"|tried 127.0.0.2 port|timed out|tried 127.0.0.3 port|refused");
}

Test(network, a_name_server_that_hangs_does_not_outlast_the_timeout) {
    mock.lookup_s = 30;
    job_run((job){.size = 2, .timeout_s = 0.3, .join = join_across});
    expect_failure(1, GRADSYNC_ERR_TIMEOUT, 1.3, "\"head.test\"|has not answered");
    expect_failure(0, GRADSYNC_ERR_TIMEOUT, 1.3, "rank 1, which has not joined");
}

Test(network, without_a_token_other_machines_are_told_to_set_one) {
    variables = "";
    mock.addresses = "192.0.2.1"; /* reserved for examples; without a token it is never contacted */
    job_run((job){.size = 2, .timeout_s = 0.3, .join = join_across});
    expect_failure(0, GRADSYNC_ERR_TIMEOUT, 2, "rank 1, which has not joined|GRADSYNC_TOKEN");
    expect_failure(1, GRADSYNC_ERR_ARGUMENT, 2, "\"head.test\" is another machine|GRADSYNC_TOKEN");
}

Test(network, a_rank_does_not_join_a_listener_that_lacks_the_token_or_show_it_the_token) {
    int listener = listen_at("127.0.0.1", &port);
    job_prepare((job){.size = 2, .join = join_across});
    job_spawn(1);
    int rank = accept(listener, NULL, NULL);
    gs_challenge challenge;
    gs_hello hello;
    cr_assert_eq(gs_challenge_generate(&challenge), GRADSYNC_OK);
    cr_assert(gs_socket_send(rank, &challenge, sizeof challenge, 0) &&
              gs_socket_receive(rank, &hello, sizeof hello, 0));
    cr_expect_null(memmem(&hello, sizeof hello, "s3cret", 6));
    gs_answer answer = gs_answer_make(&hello, &(gs_identity){.size = 2}, &hello.proof);
    cr_assert(gs_socket_send(rank, &answer, sizeof answer, 0));
    job_finish();
    expect_failure(1, GRADSYNC_ERR_ARGUMENT, 3, "another secret");
}

static gradsync_status join_and_send_too_much(int index, gs_control **control) {
    if (index != 1)
        return join_across(index, control);
    gs_rendezvous rendezvous;
    gs_connection hub;
    set_up_rank(index);
    GS_TRY(gs_rendezvous_from_env(&rendezvous));
    GS_TRY(gs_connect_to_rank0(&rendezvous,
                               &(gs_wait){.started = gs_running_time(), .timeout_s = 20}, &hub));
    uint32_t header[] = {GS_MESSAGE_REPORT, UINT32_MAX};
    REQUIRE(gs_socket_send(hub.socket, header, sizeof header, 0));
    await_end_of(0);
    return GRADSYNC_OK;
}

Test(network, an_oversized_message_fails_the_group_and_names_its_sender) {
    job_run((job){.size = 3, .join = join_and_send_too_much});
    expect_shared_failure(1, GRADSYNC_ERR_PEER, 3, "rank 1 |garbled");
}

static int victim;

static gradsync_status die_and_leave_a_child(gs_control *control, int rank) {
    enter_steps(control, 1, 2);
    GS_TRY(gs_control_barrier(control));
    if (rank != victim)
        return wait_in_vain(control);
    mark_time();
    if (fork() == 0) {
        for (int i = 0; i < 1000 && !outcome_of(!victim)->has_ended; i++)
            gs_sleep(0.01);
        _exit(0);
    }
    return raise(SIGKILL);
}

Test(network, a_death_is_named_though_a_forked_child_lives) {
    for (victim = 0; victim < 2; victim++) {
        job_run((job){.size = 2, .join = join_across, .body = die_and_leave_a_child});
        expect_failure(!victim, GRADSYNC_ERR_PEER, 3,
                       victim ? "rank 1 |on node1) died|step 2" : "rank 0 |on node0) died|step 2");
    }
}

static gradsync_status leave_at_once(gs_control *control, int rank) {
    if (rank != victim)
        await_end_of(victim);
    enter_steps(control, 1, 1000);
    return rank == victim ? GRADSYNC_OK : gs_control_confirm(control);
}

Test(network, a_rank_that_left_is_still_confirmed) {
    for (victim = 0; victim < 2; victim++) {
        job_run((job){.size = 2, .join = join_across, .body = leave_at_once});
        expect_success();
    }
}

/* ---- A store with one key, after PyTorch's TCPStoreBackend.hpp ------------------------------- */

static gradsync_id stored;
static pthread_mutex_t store_lock = PTHREAD_MUTEX_INITIALIZER;

static bool take(int client, void *data, size_t size) {
    return recv(client, data, size, MSG_WAITALL) == (ssize_t)size;
}

static bool take_string(int client, gradsync_id *string) {
    uint64_t size;
    return take(client, &size, sizeof size) && size <= sizeof *string && take(client, string, size);
}

static bool serve_request(int client, uint8_t opcode) {
    gradsync_id key;
    uint64_t number = sizeof stored;
    if (opcode == 1)
        return take_string(client, &key) && take_string(client, &stored);
    if (opcode == 3)
        return take_string(client, &key) && gs_socket_send(client, &number, sizeof number, 0) &&
               gs_socket_send(client, &stored, sizeof stored, 0);
    return opcode == 5 && take(client, &number, sizeof number) && number == 1 &&
           take_string(client, &key) && gs_socket_send(client, &(uint8_t){!stored.bytes[0]}, 1, 0);
}

static void *serve_client(void *argument) {
    int client = (int)(intptr_t)argument;
    uint8_t opcode;
    uint32_t magic;
    bool is_valid =
        take(client, &opcode, 1) && opcode == 0 && take(client, &magic, 4) && magic == 0x3C85F7CE;
    while (is_valid && take(client, &opcode, 1)) {
        pthread_mutex_lock(&store_lock);
        is_valid = serve_request(client, opcode);
        pthread_mutex_unlock(&store_lock);
    }
    close(client);
    return NULL;
}

static void *drop_client(void *argument) {
    close((int)(intptr_t)argument);
    return NULL;
}

static void start_store(void *(*serve)(void *)) {
    int listener = listen_at("127.0.0.1", &port);
    if (fork() != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (pthread_t thread;; pthread_detach(thread))
        pthread_create(&thread, NULL, serve, (void *)(intptr_t)accept(listener, NULL, NULL));
}

static gradsync_status join_with_rank_0_last(int index, gs_control **control) {
    gs_sleep(index == 0 ? 0.1 : 0);
    return join_across(index, control);
}

Test(network, torchrun_s_store_gives_the_secret_and_a_stale_one_does_no_harm) {
    variables = "TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=none";
    start_store(serve_client);
    for (int restart = 0; restart < 2; restart++) {
        job_run((job){.size = 4, .join = join_with_rank_0_last});
        expect_success();
        cr_expect_eq(outcome_of(3)->rank_info.machines, 2);
    }
}

Test(network, a_store_that_only_drops_connections_ends_in_a_timeout) {
    variables = "TORCHELASTIC_USE_AGENT_STORE=True";
    start_store(drop_client);
    job_run((job){.size = 2, .timeout_s = 0.3, .join = join_across});
    for (int rank = 0; rank < 2; rank++)
        expect_failure(rank, GRADSYNC_ERR_TIMEOUT, 2, "timed out after 0.3 s");
}
