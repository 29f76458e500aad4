/* Times snapshots of a sharded state in host memory, beside a memcpy of a rank's share and beside
 * checkpoints. docs/performance.md has the figures. */
#include "base/portable.h"
#include "base/system.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    TENSORS = 64,
    ROUNDS = 3
};

typedef enum operation {
    MEMCPY,
    TAKE,
    UNTIL_WHOLE,
    CHECKPOINT_SAVE,
    SNAPSHOT_SAVE,
    UNTIL_SAVED,
    LOAD,
    RESTORE,
    OPERATIONS
} operation;

typedef struct benchmark {
    gradsync_group *group;
    const char *path;
    size_t bytes;         /* of the whole state */
    char *memory, *spare; /* each has room for a share */
    size_t share;
    gradsync_tensor tensors[TENSORS];
} benchmark;

static void require(bool succeeded, const char *cause) {
    if (succeeded)
        return;
    fprintf(stderr, "bench_snapshot: %s\n", cause ? cause : strerror(errno));
    exit(1);
}

static void check(gradsync_status status) {
    require(status == GRADSYNC_OK, gradsync_last_error());
}

static uint64_t word_at(size_t id, size_t index) {
    return gs_mix(id, index);
}

/* Returns whether the shards held the state already. */
static bool visit_shards(const benchmark *self, bool writes) {
    size_t run = self->share / TENSORS / sizeof(uint64_t), first = run * gradsync_rank(self->group);
    bool is_right = true;
    for (size_t id = 0; id < TENSORS; id++) {
        uint64_t *words = self->tensors[id].data;
        for (size_t i = 0; i < run && first + i < self->tensors[id].count; i++) {
            is_right &= words[i] == word_at(id, first + i);
            if (writes)
                words[i] = word_at(id, first + i);
        }
    }
    return is_right;
}

static void cut_shards(benchmark *self) {
    static char names[TENSORS][16];
    size_t count = self->bytes / TENSORS / sizeof(uint64_t);
    size_t each = gs_divide_up(count, gradsync_num_workers(self->group)) * sizeof(uint64_t);
    self->share = each * TENSORS;
    free(self->memory);
    require((self->memory = malloc(self->share)), NULL);
    memset(self->memory, 1, self->share);
    for (size_t id = 0; id < TENSORS; id++) {
        snprintf(names[id], sizeof *names, "tensor%zu", id);
        self->tensors[id] = (gradsync_tensor){
            sizeof(gradsync_tensor), names[id], self->memory + id * each, count, GRADSYNC_I64,
            .sharded = true};
    }
}

static void run(const benchmark *self, operation kind) {
    bool found;
    if (kind == MEMCPY)
        memcpy(self->spare, self->memory, self->share);
    if (kind == TAKE || kind == SNAPSHOT_SAVE)
        check(gradsync_snapshot_take(self->group, self->tensors, TENSORS, NULL));
    if (kind == SNAPSHOT_SAVE)
        check(gradsync_snapshot_save(self->group, self->path));
    if (kind == UNTIL_WHOLE || kind == UNTIL_SAVED)
        check(gradsync_snapshot_wait(self->group));
    if (kind == CHECKPOINT_SAVE || kind == LOAD)
        check((kind == LOAD ? gradsync_checkpoint_load : gradsync_checkpoint_save)(
            self->group, self->path, self->tensors, TENSORS, NULL));
    if (kind == RESTORE)
        check(gradsync_snapshot_restore(self->group, self->tensors, TENSORS, NULL, &found));
}

/* The slowest rank's time. */
static double time_operation(const benchmark *self, operation kind) {
    if (kind == LOAD || kind == RESTORE)
        memset(self->memory, 0, self->share);
    check(gradsync_barrier(self->group));
    double start = gs_now();
    run(self, kind);
    double seconds = gs_now() - start;
    check(gradsync_all_reduce_scalars(self->group, &seconds, 1, GRADSYNC_MAX));
    require((kind != LOAD && kind != RESTORE) || visit_shards(self, false), "the state is wrong");
    return seconds;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void print_row(const benchmark *self, const char *name, double ours, const char *yardstick,
                      double theirs) {
    if (gradsync_rank(self->group) == 0)
        printf("%-28s %9.3f  %-19s %9.3f  %5.2f\n", name, ours, yardstick, theirs, ours / theirs);
}

static double peak_mib(void) {
    struct rusage usage;
    require(getrusage(RUSAGE_SELF, &usage) == 0, NULL);
    return (double)usage.ru_maxrss / 1024;
}

static void measure(benchmark *self) {
    double seconds[OPERATIONS][ROUNDS], median[OPERATIONS];
    require((self->spare = malloc(self->share)), NULL);
    run(self, MEMCPY);
    double before = peak_mib();
    run(self, TAKE);
    run(self, UNTIL_WHOLE);
    for (int round = 0; round < ROUNDS; round++)
        for (operation kind = MEMCPY; kind < OPERATIONS; kind++)
            seconds[kind][round] = time_operation(self, kind);
    double added = peak_mib() - before;
    check(gradsync_all_reduce_scalars(self->group, &added, 1, GRADSYNC_MAX));
    free(self->spare);
    for (operation kind = MEMCPY; kind < OPERATIONS; kind++) {
        qsort(seconds[kind], ROUNDS, sizeof(double), ascending);
        median[kind] = seconds[kind][ROUNDS / 2];
    }
    if (gradsync_rank(self->group) == 0)
        puts("# measure                     snapshot  yardstick                      ratio");
    print_row(self, "take, s", median[TAKE], "memcpy", median[MEMCPY]);
    print_row(self, "  then until whole, s", median[UNTIL_WHOLE], "memcpy", median[MEMCPY]);
    print_row(self, "take and save, s", median[SNAPSHOT_SAVE], "checkpoint_save",
              median[CHECKPOINT_SAVE]);
    print_row(self, "  then until saved, s", median[UNTIL_SAVED], "checkpoint_save",
              median[CHECKPOINT_SAVE]);
    print_row(self, "restore, s", median[RESTORE], "load, cached", median[LOAD]);
    print_row(self, "host memory, MiB", added, "a rank's share", (double)self->share / (1 << 20));
}

static void measure_after_loss(benchmark *self) {
    if (gradsync_barrier(self->group) == GRADSYNC_OK && gradsync_rank(self->group) == 0)
        raise(SIGKILL);
    while (gradsync_group_status(self->group) == GRADSYNC_OK)
        gs_sleep(1e-3);
    check(gradsync_group_recover(self->group, NULL, 0, NULL, NULL));
    cut_shards(self);
    double load_s = time_operation(self, LOAD);
    print_row(self, "restore after a loss, s", time_operation(self, RESTORE), "load, cached",
              load_s);
}

int main(int argc, char **argv) {
    long mib = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
    require(mib > 0 && mib < 1 << 24, "usage: bench_snapshot NEW_FILE MIB");
    benchmark self = {.path = argv[1], .bytes = (size_t)mib << 20};
    gradsync_group_config config = {sizeof config, .memory = GRADSYNC_MEMORY_HOST};
    require(access(self.path, F_OK) != 0, "the file exists already");
    setvbuf(stdout, NULL, _IOLBF, 0);
    check(gradsync_group_from_env(&config, &self.group));
    check(gradsync_group_recover(self.group, NULL, 0, NULL, NULL));
    cut_shards(&self);
    (void)visit_shards(&self, true);
    measure(&self);
    if (getenv("GRADSYNC_MIN_WORKERS") && gradsync_is_distributed(self.group))
        measure_after_loss(&self);
    require(gradsync_rank(self.group) != 0 || unlink(self.path) == 0, NULL);
    gradsync_group_destroy(self.group);
    free(self.memory);
    return 0;
}
