#include "core/process.h"

#include "base/portable.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <search.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

sim_configuration sim_settings;
gpusim_counts sim_counts;
_Thread_local bool sim_in_host_function;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t started = PTHREAD_ONCE_INIT;
static bool forked;
static int trace_file = -1;
static uint64_t draws;
static void *handles[SIM_HANDLE_KINDS];
static _Thread_local const char *call_name;

void sim_violation(const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "gpusim: %s\n", text);
    abort();
}

void sim_lock(void) {
    pthread_mutex_lock(&lock);
}

void sim_unlock(void) {
    pthread_mutex_unlock(&lock);
}

void sim_wait(pthread_cond_t *condition) {
    pthread_cond_wait(condition, &lock);
}

/* The wall clock, which is what a statically initialised condition variable waits on. */
double sim_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void sim_wait_until(pthread_cond_t *condition, double deadline) {
    struct timespec until = {.tv_sec = (time_t)deadline};
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
    pthread_cond_timedwait(condition, &lock, &until);
}

static uint64_t read_number(const char *name, uint64_t fallback, uint64_t least, uint64_t most) {
    const char *text = getenv(name);
    if (!text || !*text)
        return fallback;
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (errno || *end || *text == '-' || value < least || value > most)
        sim_violation("%s=%s is not a number from %" PRIu64 " to %" PRIu64, name, text, least,
                      most);
    return value;
}

/* The list ends at its first invalid entry [Programming Guide, CUDA Environment Variables]. */
static void choose_devices(int installed) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) {
        for (; sim_settings.devices < installed; sim_settings.devices++)
            sim_settings.physical[sim_settings.devices] = sim_settings.devices;
        return;
    }
    bool taken[SIM_MAX_DEVICES] = {false};
    for (char *end;; list = end + 1) {
        long device = strtol(list, &end, 10);
        if (end == list || device < 0 || device >= installed || taken[device])
            return;
        taken[device] = true;
        sim_settings.physical[sim_settings.devices++] = (int)device;
        if (*end != ',')
            return;
    }
}

static void note_fork(void) {
    forked = true;
    sim_unlock();
}

void sim_trace(const char *event, const char *subject) {
    if (trace_file >= 0)
        dprintf(trace_file, "%s %s\n", event, subject);
}

static void open_trace(void) {
    const char *path = getenv("GPUSIM_TRACE"), *rank = getenv("RANK");
    if (!path || !*path)
        return;
    sim_lock();
    trace_file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (trace_file < 0)
        sim_violation("GPUSIM_TRACE: cannot open %s: %s", path, strerror(errno));
    sim_trace("process", rank ? rank : "0");
    sim_unlock();
}

static void start(void) {
    open_trace();
    choose_devices((int)read_number("GPUSIM_DEVICES", 8, 0, SIM_MAX_DEVICES));
    sim_settings.multiprocessors = (int)read_number("GPUSIM_MULTIPROCESSORS", 4, 1, 1024);
    sim_settings.compute_capability = (int)read_number("GPUSIM_COMPUTE_CAPABILITY", 75, 75, 999);
    sim_settings.seed = read_number("GPUSIM_SEED", 0, 0, UINT64_MAX);
    sim_settings.fail_at = read_number("GPUSIM_FAIL_AT", 0, 0, UINT64_MAX);
    sim_settings.slow_teardown = read_number("GPUSIM_SLOW_TEARDOWN", 0, 0, 1);
    sim_settings.nccl_version = (int)read_number("GPUSIM_NCCL_VERSION", 0, 0, INT_MAX);
    sim_settings.nccl_peer_error = (int)read_number("GPUSIM_NCCL_PEER_ERROR", 0, 0, 6);
    sim_settings.nccl_abort_ms = (int)read_number("GPUSIM_NCCL_ABORT_MS", 3, 0, 60000);
    sim_settings.allows_overlap = read_number("GPUSIM_NCCL_ALLOW_OVERLAP", 0, 0, 1);
    const char *connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    sim_settings.one_queue = connections && strcmp(connections, "1") == 0;
    const char *loading = getenv("CUDA_MODULE_LOADING");
    sim_settings.eager_loading = loading && strcmp(loading, "EAGER") == 0;
    pthread_atfork(sim_lock, sim_unlock, note_fork);
}

void sim_enter(const char *call) {
    if (sim_in_host_function)
        sim_violation("a host function called %s [CUDA Runtime API, cudaLaunchHostFunc]", call);
    pthread_once(&started, start);
    sim_lock();
    call_name = call;
}

const char *sim_call_name(void) {
    return call_name;
}

bool sim_inject_failure(void) {
    if (++sim_counts.fallible_calls != sim_settings.fail_at)
        return false;
    fprintf(stderr, "GPUSIM_FAIL_AT=%" PRIu64 ": %s fails\n", sim_settings.fail_at, call_name);
    return true;
}

bool sim_forked(void) {
    return forked;
}

uint64_t sim_random(void) {
    return gs_mix(sim_settings.seed, ++draws);
}

void gpusim_read_counts(gpusim_counts *counts) {
    sim_lock();
    *counts = sim_counts;
    sim_unlock();
}

#define FIELD(name)                                                                                \
    { #name, &sim_counts.name }

uint64_t gpusim_read_count(const char *name) {
    static const struct {
        const char *name;
        const uint64_t *count;
    } fields[] = {FIELD(kernel_launches),      FIELD(nccl_calls),
                  FIELD(nccl_launches),        FIELD(nccl_bytes),
                  FIELD(cublas_calls),         FIELD(copies),
                  FIELD(allocations),          FIELD(live_objects),
                  FIELD(live_device_bytes),    FIELD(peak_device_bytes),
                  FIELD(host_waits),           FIELD(queued_commands),
                  FIELD(lazy_loads),           FIELD(contexts),
                  FIELD(fallible_calls),       FIELD(kernel_bytes_read),
                  FIELD(kernel_bytes_written), FIELD(kernel_bytes_coalesced_16),
                  FIELD(kernel_local_bytes),   FIELD(kernel_host_reads),
                  FIELD(host_polls),           FIELD(nccl_registered_calls)};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (strcmp(fields[i].name, name) == 0) {
            sim_lock();
            uint64_t count = *fields[i].count;
            sim_unlock();
            return count;
        }
    sim_violation("gpusim_read_count: there is no count named %s", name);
}

static int compare_handles(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

void sim_handle_add(sim_handle_kind kind, void *handle) {
    if (!tsearch(handle, &handles[kind], compare_handles))
        sim_violation("out of host memory");
    sim_counts.live_objects++;
}

void sim_handle_check(sim_handle_kind kind, const void *handle) {
    static const char *const names[SIM_HANDLE_KINDS] = {
        "stream", "event", "graph", "executable graph", "communicator", "cuBLAS handle"};
    if (!tfind(handle, &handles[kind], compare_handles))
        sim_violation("%s: %s %p was destroyed, or never existed", call_name, names[kind], handle);
}

void sim_handle_remove(sim_handle_kind kind, const void *handle) {
    sim_handle_check(kind, handle);
    tdelete(handle, &handles[kind], compare_handles);
    sim_counts.live_objects--;
}

void sim_start_thread(const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, saved;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV); /* a host function may touch device memory */
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (error)
        sim_violation("cannot start a thread: %s", strerror(error));
    pthread_setname_np(thread, name);
    pthread_detach(thread);
}

void *sim_allocate(size_t bytes) {
    void *memory = calloc(1, gs_max(bytes, 1));
    if (!memory)
        sim_violation("out of host memory");
    return memory;
}

void *sim_reserve(void *items, size_t *capacity, size_t count, size_t item_bytes) {
    if (items && count <= *capacity)
        return items;
    *capacity = gs_max(gs_max(count, 2 * *capacity), 2);
    void *larger = realloc(items, *capacity * item_bytes);
    if (!larger)
        sim_violation("out of host memory");
    return larger;
}
