/* gradsync_allocate on the host: who can reach the memory, and for how long. */
#include "harness/suite.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    COUNT = 100000,
    NOBODY = 65534
};

static tensor allocated(void) {
    tensor made = {NULL, COUNT, GRADSYNC_F32};
    OK(gradsync_allocate(me.group, bytes_of(made), &made.data));
    return made;
}

/* ---- A rank that wakes after the others have given up ---------------------------------------- */

static tensor trapped;

/* Runs when a rank first touches its tensor, and so has taken a piece of the work. Rank 1 stops
 * there. Rank 0 waits for that, or it would leave no piece to rank 1. */
static void spring_trap(int signal_number) {
    (void)signal_number;
    if (me.rank == 1) {
        announce();
        lose_rank(SIGSTOP, 0);
    }
    await_announcements(1);
    mprotect(trapped.data, bytes_of(trapped), PROT_READ | PROT_WRITE);
}

static bool wake_rank_1(void) {
    bool has_given_up = await_announced(2);
    continue_rank(1);
    return has_given_up;
}

RANK_TEST(host_allocated, a_rank_that_wakes_cannot_write_to_a_survivor, .ranks = {2}, .variants = 2,
          .supervise = wake_rank_1) {
    gradsync_reducer *reducer = new_reducer(DEFAULTS);
    add_layer(reducer, 0, trapped = allocated());
    OK(gradsync_reducer_commit(reducer));
    fill(trapped, me.rank + 1);
    meet();
    OK(gradsync_set_timeout(me.group, me.rank ? 60 : 1));
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = spring_trap}, NULL) == 0);
    CHECK(mprotect(trapped.data, bytes_of(trapped), PROT_NONE) == 0);
    gradsync_status status = me.variant
                                 ? gradsync_sync_gradients(me.group, trapped.data, COUNT, NULL)
                                 : gradsync_reducer_finish(reducer, NULL);
    if (me.rank == 1) {
        /* It may not have heard of the failure yet, but then it has the right result. */
        if (status == GRADSYNC_OK)
            CHECK_ALL(trapped, 1.5);
        announce();
        return;
    }
    FAILS(status, GRADSYNC_ERR_TIMEOUT, "rank 1");
    size_t unfinished = 0;
    for (const float *value = trapped.data; value < (float *)trapped.data + COUNT; value++)
        unfinished += *value == 1;
    CHECK(unfinished > 0 && unfinished < COUNT);
    /* Half of the pages are only read here, and must not follow the peer either. */
    fill(slice(trapped, COUNT / 2, COUNT / 2), 7);
    double *before = get(trapped);
    announce();
    await_announcements(3);
    CHECK_VALUES(trapped, before, 0);
}

/* ---- Room, owners and leftovers -------------------------------------------------------------- */

RANK_TEST(host_allocated, a_limit_on_file_size_is_named, .ranks = {2}) {
    void *data;
    struct rlimit limit = {1 << 20, 1 << 20};
    CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
    BREAKS(gradsync_allocate(me.group, 1 << 20, &data), "shared memory", "ulimit -f");
}

RANK_TEST(host_allocated, a_collective_needs_the_same_place, .ranks = {2}) {
    tensor part = slice(allocated(), (size_t)me.rank, COUNT - 1);
    FAILS(gradsync_sync_gradients(me.group, part.data, part.count, NULL), GRADSYNC_ERR_MISMATCH,
          "byte 0 of allocation 1", "byte 4 of allocation 1");
}

static int count_shared_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:gradsync ") != NULL;
    fclose(maps);
    return count;
}

static int count_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 256; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

static bool holds_in_child(bool (*claim)(const char *), const char *argument) {
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(!claim(argument));
    return waitpid(child, &status, 0) == child && status == 0;
}

static bool maps_nothing(const char *unused) {
    (void)unused;
    return count_shared_mappings() == 0;
}

RANK_TEST(host_allocated, nothing_is_left_behind, .ranks = {2}) {
    int mappings = count_shared_mappings(), descriptors = count_descriptors();
    tensor first = allocated();
    CHECK(count_shared_mappings() > mappings);
    CHECK_EQ(count_descriptors(), descriptors);
    CHECK(holds_in_child(maps_nothing, NULL));
    gradsync_free(me.group, first.data);
    CHECK_EQ(count_shared_mappings(), mappings);
    allocated();
    leave();
    CHECK_EQ(count_shared_mappings(), 0);
}

static bool holds_mark(const char *data) {
    return strcmp(data, "mark") == 0;
}

/* Such a group works in the child too. */
RANK_TEST(host_allocated, a_forked_child_inherits_a_passthroughs_memory, .ranks = {1},
          .joins_itself = true) {
    OK(join());
    CHECK(holds_in_child(holds_mark, memcpy(allocated().data, "mark", sizeof "mark")));
}

static bool is_closed_to_another_user(const char *path) {
    return setuid(NOBODY) == 0 && open(path, O_RDONLY) < 0 && (errno == EACCES || errno == EPERM);
}

/* With no name and no descriptor, the mapping's entry in /proc is the only way to the memory. */
RANK_TEST(host_allocated, another_user_cannot_open_the_memory, .ranks = {2}) {
    char *data = allocated().data, path[96];
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    snprintf(path, sizeof path, "/proc/%d/map_files/%zx-%zx", getpid(), (size_t)data,
             (size_t)data + (COUNT * sizeof(float) + page - 1) / page * page);
    if (geteuid() != 0 || access(path, R_OK) != 0)
        skip_check("only root can open the entry, and become another user");
    else
        CHECK(holds_in_child(is_closed_to_another_user, path));
}
