/* Memory that the ranks share. */
#include "backend/host/host.h"
#include "base/portable.h"
#include "net/net.h"
#include "rules/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Available memory ------------------------------------------------------------------------ */

/* Whether this process can still get some amount of memory. The kernel never refuses shared memory:
 * once it has run out, it kills a process. */

/* Returns the number that follows `key` at the start of a line, or else `otherwise`. */
static double read_number(const char *directory, const char *name, const char *key,
                          double otherwise) {
    char path[PATH_MAX], line[128];
    bool fits = snprintf(path, sizeof path, "%s/%s", directory, name) < (int)sizeof path;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (!file)
        return otherwise;
    double number = otherwise;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *start = line + strlen(key), *end;
        unsigned long long found = strtoull(start, &end, 10);
        number = end > start ? (double)found : otherwise;
    }
    fclose(file);
    return number;
}

/* The two versions of cgroups. Cached files are not counted as used, since they can be dropped. */
static const struct cgroup_version {
    const char *marker; /* stands before the path in /proc/self/cgroup */
    const char *mount, *limit, *anonymous, *shared;
} versions[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "anon ", "shmem "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", "total_shmem "},
};

/* A cgroup is also bound by those above it, and a container sees its own at the mount point. */
static double room_in_cgroup(const struct cgroup_version *version, const char *path) {
    char directory[PATH_MAX];
    double room = INFINITY;
    if (snprintf(directory, sizeof directory, "%s%s/", version->mount, path) >= PATH_MAX)
        return room;
    while (strlen(directory) > strlen(version->mount)) {
        *strrchr(directory, '/') = '\0';
        double used = read_number(directory, "memory.stat", version->anonymous, 0) +
                      read_number(directory, "memory.stat", version->shared, 0);
        room = fmin(room, read_number(directory, version->limit, "", INFINITY) - used);
    }
    return fmax(room, 0);
}

static double room_in_cgroups(void) {
    double room = INFINITY;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return room;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
            const char *marker = strstr(line, versions[i].marker);
            if (marker)
                room =
                    fmin(room, room_in_cgroup(&versions[i], marker + strlen(versions[i].marker)));
        }
    }
    fclose(file);
    return room;
}

/* MEMORY, naming the limit, unless `ranks` times `bytes` fit. A limit that cannot be read counts as
 * none. */
static gradsync_status require_room(size_t bytes, int ranks) {
    double machine = 1024 * read_number("/proc", "meminfo", "MemAvailable:", INFINITY);
    double cgroup = room_in_cgroups(), room = fmin(machine, cgroup);
    if ((double)bytes * ranks <= room)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_MEMORY,
                    "no room to allocate %zu bytes of shared memory for each of %d rank(s): %s "
                    "only %.0f bytes",
                    bytes, ranks,
                    cgroup < machine
                        ? "the memory limit of the container or job (its cgroup) leaves"
                        : "the machine's available memory is",
                    room);
}

/* ---- Shared memory --------------------------------------------------------------------------- */

static gradsync_status fail(gs_control *control, const char *action, size_t bytes, int error) {
    bool no_room = error == ENOMEM || error == ENOSPC || error == EFBIG;
    return gs_control_fail(control, no_room ? GRADSYNC_ERR_MEMORY : GRADSYNC_ERR_SYSTEM,
                           "rank %d cannot %s %zu bytes of shared memory: %s%s",
                           gs_own_job_rank(control), action, bytes, strerror(error),
                           error == EFBIG ? "; raise ulimit -f" : "");
}

/* Returns 0 or an errno value. */
static int create(size_t bytes, int *descriptor) {
    /* Going past this limit would kill the process with SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
        return EFBIG;
    *descriptor = gs_descriptor_own(memfd_create("gradsync", MFD_CLOEXEC));
    bool failed = *descriptor < 0 || fchmod(*descriptor, S_IRUSR | S_IWUSR) ||
                  ftruncate(*descriptor, (off_t)bytes);
    return failed ? errno : 0;
}

/* Collective. Makes a file with no pages yet. The caller closes it, after an error too. */
static gradsync_status shared_create(gs_control *control, size_t bytes, int *descriptor) {
    *descriptor = -1;
    int error = gs_control_rank_info(control)->rank == 0 ? create(bytes, descriptor) : 0;
    return error ? fail(control, "allocate", bytes, error)
                 : gs_control_share_descriptor(control, descriptor);
}

static gradsync_status shared_allocate(gs_control *control, int descriptor, size_t at,
                                       size_t bytes) {
    /* The pieces are small, since a signal undoes a whole call and profilers send them often. */
    const size_t piece = (size_t)256 * 1024;
    for (size_t done = 0; done < bytes;) {
        size_t length = gs_min(piece, bytes - done);
        GS_TRY(gs_control_status(control));
        int error = posix_fallocate(descriptor, (off_t)(at + done), (off_t)length);
        if (error && error != EINTR)
            return fail(control, "allocate", bytes, error);
        done += error ? 0 : length;
    }
    return GRADSYNC_OK;
}

/* `flags` are those of mmap(), which also gets *memory as its address. */
static gradsync_status shared_map_part(gs_control *control, int descriptor, size_t at, size_t bytes,
                                       int flags, void **memory) {
    void *mapped = mmap(*memory, bytes, PROT_READ | PROT_WRITE, flags, descriptor, (off_t)at);
    if (mapped == MAP_FAILED)
        return fail(control, "map", bytes, errno);
    /* A forked data loader must not keep the memory alive. */
    madvise(mapped, bytes, MADV_DONTFORK);
    *memory = mapped;
    return GRADSYNC_OK;
}

/* Each rank allocates an equal part, since going over all of it would take time that grows with
 * the square of the ranks. */
static gradsync_status allocate_together(gs_control *control, int descriptor, size_t bytes) {
    const gs_rank_info *rank_info = gs_control_rank_info(control);
    size_t offset, count;
    gs_shard_range(bytes, rank_info->rank, rank_info->size, &offset, &count);
    GS_TRY(shared_allocate(control, descriptor, offset, count));
    return gs_control_barrier(control);
}

gradsync_status gs_shared_map(gs_control *control, size_t bytes, void **memory) {
    int descriptor;
    *memory = NULL;
    gradsync_status status = shared_create(control, bytes, &descriptor);
    if (status == GRADSYNC_OK)
        status = allocate_together(control, descriptor, bytes);
    if (status == GRADSYNC_OK)
        status = shared_map_part(control, descriptor, 0, bytes, MAP_SHARED, memory);
    gs_descriptor_close(&descriptor);
    return status;
}

void gs_shared_unmap(void *memory, size_t bytes) {
    if (memory)
        munmap(memory, bytes);
}

/* ---- Allocated memory ------------------------------------------------------------------------ */

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* The memory starts private, and stays so in a group that does not communicate. A forked child
 * inherits it then, since such a group works there too. */
gradsync_status gs_host_allocate(gs_backend *backend, size_t bytes, gs_allocation **allocation) {
    (void)backend;
    gs_window *window = malloc(sizeof *window);
    if (!window)
        return gs_out_of_memory("an allocation");
    size_t stride = gs_round_up(bytes, page_bytes());
    void *data = mmap(NULL, stride, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) {
        gs_set_error("cannot map %zu bytes of memory: %s", bytes, strerror(errno));
        free(window);
        return GRADSYNC_ERR_MEMORY;
    }
    *window = (gs_window){.base = {.data = data, .bytes = bytes}, .stride = stride};
    *allocation = &window->base;
    return GRADSYNC_OK;
}

static void unmap_peers(gs_window *window) {
    gs_shared_unmap(window->copies, (size_t)window->ranks * window->stride);
    gs_shared_unmap(window->spare, window->stride);
    window->spare = window->copies = NULL;
}

/* The program's own mapping is replaced last, so that a failure leaves its contents intact. */
static gradsync_status share(gs_window *window, gs_control *control, int descriptor, bool is_new) {
    size_t stride = window->stride, at = (size_t)gs_control_rank_info(control)->rank * stride;
    /* Each rank allocates its own copy, so that the pages lie near its processor. */
    GS_TRY(shared_allocate(control, descriptor, at, stride));
    GS_TRY(gs_control_barrier(control));
    void *copies = NULL, *own = window->base.data;
    GS_TRY(shared_map_part(control, descriptor, 0, (size_t)window->ranks * stride,
                           MAP_SHARED | MAP_POPULATE, &copies));
    window->copies = copies;
    GS_TRY(shared_map_part(control, descriptor, at, stride, MAP_PRIVATE, &window->spare));
    if (!is_new)
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a failed mapping has returned
        memcpy(window->copies + at, own, stride);
    return shared_map_part(control, descriptor, at, stride, MAP_SHARED | MAP_POPULATE | MAP_FIXED,
                           &own);
}

gradsync_status gs_window_attach(gs_window *window, const gs_channel *channel, bool is_new) {
    unmap_peers(window);
    window->ranks = channel->ranks;
    if (is_new || channel->counters)
        GS_TRY(require_room(window->base.bytes, window->ranks));
    if (!channel->counters)
        return GRADSYNC_OK;
    int descriptor;
    gradsync_status status =
        shared_create(channel->control, (size_t)window->ranks * window->stride, &descriptor);
    if (status == GRADSYNC_OK)
        status = share(window, channel->control, descriptor, is_new);
    gs_descriptor_close(&descriptor);
    return status;
}

/* Writes a byte without changing it, even if another thread does. Clang would turn an atomic OR
 * with 0 into a load. */
static void rewrite(volatile atomic_uchar *byte) {
    for (unsigned char seen = *byte; !atomic_compare_exchange_weak(byte, &seen, seen);) {
    }
}

/* The file keeps its contents, because a peer that has not heard of the failure may still read
 * them, and must not find other values there. */
void gs_window_cut_off(gs_window *window) {
    char *data = window->base.data;
    size_t stride = window->stride;
    if (!window->spare ||
        mremap(window->spare, stride, stride, MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED)
        return;
    window->spare = NULL;
    /* A private page follows the file until it is first written. */
    for (size_t at = 0, page = page_bytes(); at < stride; at += page)
        rewrite((atomic_uchar *)(data + at));
}

void gs_host_deallocate(gs_backend *backend, gs_allocation *allocation) {
    (void)backend;
    gs_window *window = (gs_window *)allocation;
    unmap_peers(window);
    munmap(allocation->data, window->stride);
    free(window);
}
