#include "job.h"

#include "board.h"
#include "numbers.h"
#include "rank.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* The run that is under way. */
static job_board *board;
static process_set processes;

/* While the socket is open no other job is given the port, yet rank 0 can listen on it. */
static int reserve_port(int *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int holder = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(holder >= 0 && bind(holder, (struct sockaddr *)&address, length) == 0);
    CHECK(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    CHECK(getsockname(holder, (struct sockaddr *)&address, &length) == 0);
    *port = ntohs(address.sin_port);
    return holder;
}

static void rank_main(int rank) {
    run_process(board, rank, processes.at[rank].starts - 1);
}

static job_end end_of(int rank) {
    const process *child = &processes.at[rank];
    if (child->id || WIFSIGNALED(child->wait_status)) {
        bool as_planned =
            board->ranks[rank].lost && (child->id || WTERMSIG(child->wait_status) == SIGKILL);
        return as_planned ? JOB_PASSED : JOB_FAILED;
    }
    int code = WEXITSTATUS(child->wait_status);
    return code == JOB_PASSED || code == JOB_SKIPPED ? (job_end)code : JOB_FAILED;
}

static bool has_failed(int rank) {
    return end_of(rank) == JOB_FAILED;
}

void kill_rank(int rank) {
    board->ranks[rank].lost = true;
    process_kill(&processes, rank);
}

void stop_rank(int rank) {
    board->ranks[rank].lost = true;
    process_stop(&processes, rank);
}

void continue_rank(int rank) {
    board->ranks[rank].lost = false;
    process_continue(&processes, rank);
}

bool suspend_rank_1(void) {
    if (!await_announced(2))
        return false;
    stop_rank(1);
    announce_to_ranks();
    bool was_announced = await_announced(4);
    continue_rank(1);
    return was_announced;
}

void restart_rank(int rank) {
    kill_rank(rank);
    if (has_failed(rank))
        return;
    board->ranks[rank] = (rank_records){0};
    process_start(&processes, rank);
}

bool await_announced(int count) {
    while (board->announcements < count) {
        bool all_are_done = processes_await(&processes, 0.002, has_failed);
        for (int rank = 0; rank < board->size; rank++)
            all_are_done |= processes.at[rank].starts && has_failed(rank) && !processes.at[rank].id;
        if (all_are_done || now() > board->deadline)
            break;
    }
    return board->announcements >= count;
}

bool ranks_are_running(void) {
    (void)processes_await(&processes, 0, has_failed);
    for (int rank = 0; rank < board->size; rank++)
        if (!processes.at[rank].id && has_failed(rank))
            return false;
    return now() < board->deadline;
}

void announce_to_ranks(void) {
    board->announcements++;
}

/* A rank that was lost, or that called end_records(), may lack the last of the others' records. */
static bool records_agree(void) {
    const rank_records *longest = board->ranks;
    for (int rank = 1; rank < board->size; rank++) {
        if (board->ranks[rank].count > longest->count)
            longest = &board->ranks[rank];
    }
    for (int rank = 0; rank < board->size; rank++) {
        const rank_records *records = &board->ranks[rank];
        size_t count = records->lost || records->ended_early ? records->count : longest->count;
        for (size_t i = 0; i < count; i++) {
            if (i < records->count && records->same[i].hash == longest->same[i].hash)
                continue;
            fprintf(stderr, "%s: record %zu of rank %td %s rank %d\n", longest->same[i].where, i,
                    longest - board->ranks, i < records->count ? "differs on" : "is missing on",
                    rank);
            return false;
        }
    }
    return true;
}

static job_end judge(int count) {
    bool skipped = false;
    for (int i = 0; i < count; i++) {
        if (has_failed(i) || lseek(processes.at[i].output, 0, SEEK_END) != 0)
            return JOB_FAILED;
        skipped |= end_of(i) == JOB_SKIPPED;
    }
    if (!records_agree())
        return JOB_FAILED;
    return skipped ? JOB_SKIPPED : JOB_PASSED;
}

static void print_captured(const char *title, int file) {
    char text[16384];
    if (read_captured(file, text, sizeof text))
        fprintf(stderr, "%s%s", title, text);
}

static void report(job_end end, int count) {
    fprintf(stderr, "%s: %s memory, %d ranks%s, variant %d, schedule %u\n",
            end == JOB_FAILED ? "Failed" : "Skipped", board->plan->memory->name, board->size,
            board->no_passthrough ? ", no_passthrough" : "", board->variant, board->plan->schedule);
    for (int i = 0; i < count; i++) {
        const process *child = &processes.at[i];
        if (child->id)
            fprintf(stderr, "-- process %d: still running\n", i);
        else if (WIFSIGNALED(child->wait_status))
            fprintf(stderr, "-- process %d: %s\n", i, strsignal(WTERMSIG(child->wait_status)));
        else
            fprintf(stderr, "-- process %d: exit code %d\n", i, WEXITSTATUS(child->wait_status));
        print_captured("on standard output: ", child->output);
        print_captured("", child->log);
    }
}

static job_outcome run_once(const job *plan, int size, int variant, bool no_passthrough) {
    board = shared_memory(sizeof *board);
    board->plan = plan;
    board->size = size;
    board->variant = variant;
    board->no_passthrough = no_passthrough;
    board->deadline = now() + (plan->deadline_s ? plan->deadline_s : 90);
    int port_holder = reserve_port(&board->port);

    int count = plan->threads ? 1 : size;
    processes.main = rank_main;
    for (int i = 0; i < count; i++)
        process_start(&processes, i);
    bool was_supervised = !plan->supervise || plan->supervise();
    processes_await(&processes, was_supervised ? board->deadline - now() : 0.5, has_failed);
    job_outcome outcome = {.end = was_supervised ? judge(count) : JOB_FAILED};
    if (outcome.end != JOB_PASSED)
        report(outcome.end, count);

    processes_close(&processes);
    for (int rank = 0; rank < size; rank++)
        outcome.digest = mix(outcome.digest, board->ranks[rank].digest);
    close(port_holder);
    munmap(board, sizeof *board);
    return outcome;
}

static const char *subset_ranks(void) {
    return getenv("GRADSYNC_TEST_SUBSET");
}

/* Real GPUs have time for one size of each job: the nearest to GRADSYNC_TEST_SUBSET ranks. The
 * deadline is short, so that a job that hangs shows its logs before its part runs out of time.
 * Returns false if the job needs several ranks, and only one can run. */
static bool fit_to_subset(job *plan) {
    int wanted = strcmp(subset_ranks(), "1") == 0 ? 1 : 2, size = plan->ranks[0];
    for (int i = 1; i < MAX_RANKS && plan->ranks[i]; i++) {
        if (abs(plan->ranks[i] - wanted) < abs(size - wanted))
            size = plan->ranks[i];
        plan->ranks[i] = 0;
    }
    plan->ranks[0] = size;
    plan->deadline_s = 30;
    return wanted > 1 || size == 1;
}

/* A skipped run does not end the job, so that it cannot hide the failure of a later one. */
job_outcome run_job(job plan) {
    job_outcome outcome = {.end = JOB_PASSED};
    if (!plan.memory)
        plan.memory = memory_under_test();
    CHECK(plan.ranks[0] > 0);
    if (in_hardware_subset() && !fit_to_subset(&plan)) {
        fprintf(stderr, "skipped a check: it needs several ranks\n");
        return (job_outcome){.end = JOB_SKIPPED};
    }
    for (int i = 0; i < MAX_RANKS && plan.ranks[i]; i++) {
        int modes = plan.ranks[i] == 1 && !plan.joins_itself ? 2 : 1;
        for (int run = 0; run < modes * (plan.variants ? plan.variants : 1); run++) {
            job_outcome last = run_once(&plan, plan.ranks[i], run / modes, run % modes);
            if (last.end == JOB_FAILED)
                return last;
            outcome =
                (job_outcome){outcome.end == JOB_SKIPPED ? JOB_SKIPPED : last.end, last.digest};
        }
    }
    return outcome;
}

void run_in_this_process(void (*run)(void), const memory_kind *memory) {
    board = shared_memory(sizeof *board);
    board->plan = &(job){.run = run, .memory = memory, .joins_itself = true};
    board->size = 1;
    reserve_port(&board->port);
    run_process(board, 0, 0);
}

bool in_hardware_subset(void) {
    return subset_ranks() != NULL;
}
