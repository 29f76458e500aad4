#include "rank.h"

#include "board.h"
#include "numbers.h"
#include "usage.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct owned {
    void (*release)(void *object);
    void *object;
    struct owned *next;
} owned;

_Thread_local rank_context me;
static _Thread_local owned *reducers, *resources;
static _Thread_local bool device_prepared;
static _Thread_local int meetings;
static job_board *board;
static int restarts;
static atomic_bool skipped_a_check;

static struct timespec duration(double seconds) {
    time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - (double)whole) * 1e9)};
}

void set_number(const char *variable, long long value) {
    char text[32];
    snprintf(text, sizeof text, "%lld", value);
    setenv(variable, text, true);
}

const char *own_log(void) {
    size_t capacity = 1 << 16;
    char *text = scratch(capacity, 1);
    read_captured(STDERR_FILENO, text, capacity);
    return text;
}

static void *own(owned **list, void (*release)(void *), void *object) {
    owned *entry = malloc(sizeof *entry);
    CHECK(entry);
    *entry = (owned){release, object, *list};
    *list = entry;
    return object;
}

static void release_list(owned **list) {
    while (*list) {
        owned *entry = *list;
        *list = entry->next;
        entry->release(entry->object);
        free(entry);
    }
}

void *scratch(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    CHECK(memory);
    return own(&resources, free, memory);
}

void *allocate(size_t bytes) {
    return own(&resources, me.memory->release, me.memory->allocate(bytes));
}

gradsync_stream new_stream(void) {
    return own(&resources, me.memory->destroy_stream, me.memory->create_stream());
}

static void destroy_reducer(void *reducer) {
    gradsync_reducer_destroy(reducer);
}

void own_reducer(gradsync_reducer *reducer) {
    own(&reducers, destroy_reducer, reducer);
}

void release_all(void) {
    release_list(&reducers);
    release_list(&resources);
}

void prepare_device(void) {
    if (device_prepared)
        return;
    me.memory->select_device(me.rank, me.size);
    me.stream = me.memory->create_stream();
    device_prepared = true;
}

gradsync_status join(void) {
    prepare_device();
    return gradsync_group_from_env(&me.config, &me.group);
}

void leave(void) {
    release_list(&reducers);
    gradsync_group_destroy(me.group);
    me.group = NULL;
}

static void await_count(const atomic_int *counter, int count) {
    while (*counter < count)
        sleep_for(0.001);
}

void meet(void) {
    board->meetings++;
    await_count(&board->meetings, ++meetings * me.size);
}

gradsync_status await_failure(void) {
    for (double start = now(); gradsync_group_status(me.group) == GRADSYNC_OK; sleep_for(0.005))
        CHECK_AT_MOST(now() - start, PROMPT_S);
    return gradsync_group_status(me.group);
}

void announce(void) {
    board->announcements++;
}

void await_announcements(int count) {
    await_count(&board->announcements, count);
}

void record(const void *data, size_t bytes) {
    rank_records *records = &board->ranks[me.rank];
    records->digest = mix(records->digest, hash_bytes(data, bytes));
}

/* Records beyond the board's capacity all go into its last entry. */
void record_same(const char *where, const void *data, size_t bytes) {
    rank_records *records = &board->ranks[me.rank];
    CHECK_THAT(!records->ended_early, "%s: a record after end_records()", where);
    size_t last = records->count - (records->count == BOARD_RECORDS);
    records->same[last].hash = mix(records->same[last].hash, hash_bytes(data, bytes));
    records->same[last].where = where;
    records->count = last + 1;
    record(data, bytes);
}

void end_records(void) {
    board->ranks[me.rank].ended_early = true;
}

void record_same_error(const char *where) {
    record_same(where, gradsync_last_error(), strlen(gradsync_last_error()));
}

void lose_rank(int signal_number, double delay_s) {
    board->ranks[me.rank].lost = true;
    if (delay_s == 0) {
        raise(signal_number);
        return;
    }
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal_number};
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = duration(delay_s)}, NULL) == 0);
}

void skip_job(void) {
    end_records();
    _exit(JOB_SKIPPED);
}

void skip_check(const char *reason) {
    if (!atomic_exchange(&skipped_a_check, true))
        fprintf(stderr, "skipped a check: %s\n", reason);
}

static rank_context context_of(int rank) {
    return (rank_context){
        .rank = rank,
        .size = board->size,
        .variant = board->variant,
        .restarts = restarts,
        .input = board->plan->input,
        .memory = board->plan->memory,
        .config = {.struct_size = sizeof(gradsync_group_config),
                   .memory = board->plan->memory->memory,
                   .keep_device = !board->plan->threads,
                   .no_passthrough = board->no_passthrough,
                   .timeout_s = 60},
    };
}

static void *run_rank(void *context) {
    me = *(rank_context *)context;
    if (board->plan->threads)
        prepare_device();
    else if (!board->plan->joins_itself)
        OK(join());
    board->plan->run();
    leave();
    release_all();
    if (device_prepared)
        me.memory->destroy_stream(me.stream);
    return NULL;
}

static void run_threads(rank_context first) {
    gradsync_group *groups[MAX_RANKS];
    rank_context contexts[MAX_RANKS];
    pthread_t threads[MAX_RANKS];
    if (first.memory != host_memory && gradsync_device_count() < first.size)
        skip_job();
    OK(gradsync_group_for_threads(first.size, &first.config, groups));
    for (int rank = 0; rank < first.size; rank++) {
        contexts[rank] = context_of(rank);
        contexts[rank].group = groups[rank];
        CHECK(pthread_create(&threads[rank], NULL, run_rank, &contexts[rank]) == 0);
    }
    for (int rank = 0; rank < first.size; rank++)
        pthread_join(threads[rank], NULL);
}

static void set_environment(int rank) {
    static const char *const settings[] = {"GRADSYNC_LOG", "GRADSYNC_PROFILE", "GRADSYNC_TIMEOUT"};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        unsetenv(settings[i]);
    /* Without a file, NCCL logs to standard output, which must stay empty. */
    if (!getenv("NCCL_DEBUG_FILE"))
        unsetenv("NCCL_DEBUG");
    set_number("RANK", rank);
    set_number("LOCAL_RANK", rank);
    if (restarts > 0)
        setenv("GRADSYNC_REPLACEMENT", "1", true);
    set_number("WORLD_SIZE", board->size);
    set_number("LOCAL_WORLD_SIZE", board->size);
    set_number("MASTER_PORT", board->port);
    setenv("MASTER_ADDR", "127.0.0.1", true);
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    if (board->plan->schedule)
        set_number("GPUSIM_SEED", board->plan->schedule);
}

/* After a failure, a thread of the library may still be cleaning up. */
static void check_for_leaks(void) {
    usage left = available_usage();
    for (double deadline = now() + 5; now() < deadline; left = available_usage()) {
        if (!left.live_heap_blocks && !left.gpu.live_objects)
            return;
        sleep_for(0.01);
    }
    CHECK_EQ(left.live_heap_blocks, 0);
    CHECK_EQ(left.gpu.live_objects, 0);
}

void run_process(job_board *shared_board, int rank, int earlier_starts) {
    board = shared_board;
    restarts = earlier_starts;
    set_environment(rank);
    watch_heap();
    rank_context context = context_of(rank);
    if (board->plan->threads)
        run_threads(context);
    else
        run_rank(&context);
    check_for_leaks();
    exit(skipped_a_check ? JOB_SKIPPED : JOB_PASSED);
}
