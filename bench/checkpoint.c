/* Times checkpoints in host memory beside a plain write, with fsync, and a plain read of the same
 * bytes by rank 0. docs/performance.md has the figures. */
#include "base/portable.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    TENSORS = 64,
    ROUNDS = 5
};

typedef enum operation {
    WRITE,
    READ_CACHED,
    READ_FROM_DISK,
    OPERATIONS
} operation;

typedef struct benchmark {
    gradsync_group *group;
    const char *path;
    char *memory; /* has room for the whole state on rank 0 */
    size_t bytes;
    gradsync_tensor tensors[TENSORS];
} benchmark;

static void require(bool succeeded, const char *cause) {
    if (succeeded)
        return;
    fprintf(stderr, "bench_checkpoint: %s\n", cause ? cause : strerror(errno));
    exit(1);
}

static void check(gradsync_status status) {
    require(status == GRADSYNC_OK, gradsync_last_error());
}

static void run_plain(const benchmark *self, bool writes) {
    int file = open(self->path, writes ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY, 0600);
    require(file >= 0, NULL);
    for (size_t at = 0; at < self->bytes;) {
        ssize_t moved = writes ? write(file, self->memory + at, self->bytes - at)
                               : read(file, self->memory + at, self->bytes - at);
        require(moved > 0, NULL);
        at += (size_t)moved;
    }
    require((!writes || fsync(file) == 0) && close(file) == 0, NULL);
}

static void drop_from_cache(const char *path) {
    int file = open(path, O_RDONLY);
    require(file >= 0 && posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0, NULL);
    close(file);
}

static double time_operation(const benchmark *self, operation kind, bool plain) {
    bool is_first = gradsync_rank(self->group) == 0;
    if (is_first && kind == READ_FROM_DISK)
        drop_from_cache(self->path);
    check(gradsync_barrier(self->group));
    double start = gs_now();
    if (!plain)
        check((kind == WRITE ? gradsync_checkpoint_save : gradsync_checkpoint_load)(
            self->group, self->path, self->tensors, TENSORS, NULL));
    else if (is_first)
        run_plain(self, kind == WRITE);
    check(gradsync_barrier(self->group));
    return gs_now() - start;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double seconds[ROUNDS]) {
    qsort(seconds, ROUNDS, sizeof *seconds, ascending);
    return seconds[ROUNDS / 2];
}

static void measure(benchmark *self, bool sharded) {
    static const char *const labels[] = {"save", "load, cached", "load, from disk"};
    static char names[TENSORS][16];
    double seconds[OPERATIONS][2][ROUNDS];
    bool is_first = gradsync_rank(self->group) == 0;
    for (size_t id = 0, each = self->bytes / TENSORS; id < TENSORS; id++) {
        snprintf(names[id], sizeof *names, "tensor%zu", id);
        self->tensors[id] =
            (gradsync_tensor){sizeof(gradsync_tensor), names[id], self->memory + id * each,
                              each / sizeof(float), .sharded = sharded};
    }
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        for (operation kind = WRITE; kind < OPERATIONS; kind++)
            seconds[kind][turn % 2][turn / 2] = time_operation(self, kind, turn % 2);
        require(!is_first || unlink(self->path) == 0, NULL);
    }
    for (operation kind = WRITE; is_first && kind < OPERATIONS; kind++) {
        double ours = median(seconds[kind][false]), plain = median(seconds[kind][true]);
        printf("%5d  %-7s  %-15s  %10.3f  %7.3f  %5.2f\n", gradsync_num_workers(self->group),
               sharded ? "sharded" : "whole", labels[kind], ours, plain, ours / plain);
    }
}

int main(int argc, char **argv) {
    long mib = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
    require(mib > 0 && mib < 1 << 24, "usage: bench_checkpoint NEW_FILE MIB");
    benchmark self = {.path = argv[1], .bytes = (size_t)mib << 20};
    gradsync_group_config config = {sizeof config, .memory = GRADSYNC_MEMORY_HOST};
    require(access(self.path, F_OK) != 0, "the file exists already");
    check(gradsync_group_from_env(&config, &self.group));
    self.memory = malloc(self.bytes);
    require(self.memory, NULL);
    /* A file system that compresses would gain from a simpler pattern. */
    for (size_t i = 0; i < self.bytes / sizeof(uint64_t); i++)
        ((uint64_t *)self.memory)[i] = gs_mix(0, i);
    if (gradsync_rank(self.group) == 0)
        puts("ranks  tensors  operation        gradsync s  plain s  ratio");
    measure(&self, false);
    if (gradsync_is_distributed(self.group))
        measure(&self, true);
    gradsync_group_destroy(self.group);
    free(self.memory);
    return 0;
}
