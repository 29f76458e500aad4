/* What only gpusim promises: its settings, its counts, and several devices on any machine. */
#include "behaviour.h"
#include "core/floats.h"
#include "kernels.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

gpusim_counts counts(void) {
    gpusim_read_counts_function *read_counts = dlsym(RTLD_DEFAULT, "gpusim_read_counts");
    CHECK(read_counts);
    gpusim_counts now;
    read_counts(&now);
    return now;
}

static void visible_devices_are_renumbered(void) {
    OK(setenv("GPUSIM_DEVICES", "6", 1));
    OK(setenv("CUDA_VISIBLE_DEVICES", "5,2,6,1", 1));
    int count;
    char bus[16];
    OK(cudaGetDeviceCount(&count));
    OK(cudaDeviceGetPCIBusId(bus, sizeof bus, 1));
    CHECK(count == 2 && strcmp(bus, "0000:02:00.0") == 0 && counts().contexts == 0);
    OK(cudaSetDevice(1));
    CHECK(counts().contexts == 2);
}

static void streams_and_events_belong_to_a_device(void) {
    cudaStream_t stream = new_stream();
    OK(cudaSetDevice(1));
    EXPECT(launch_empty(1, 1, stream), cudaErrorInvalidResourceHandle);
    EXPECT(cudaEventRecord(new_event(), stream), cudaErrorInvalidResourceHandle);
}

static void large_memory_is_poisoned_and_cheap(void) {
    size_t bytes = (size_t)5 << 30;
    char *memory = device_bytes(bytes);
    OK(cudaMemset(memory + bytes - 4, 0, 4));
    float values[2];
    read_back(values, memory + bytes - sizeof values, sizeof values, NULL);
    CHECK(isnan(values[0]) && values[1] == 0);
    read_back(values, memory + bytes / 2 - 4, sizeof values, NULL);
    CHECK(isnan(values[0]) && isnan(values[1]));
    struct rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    CHECK(usage.ru_maxrss < 1 << 20);
    OK(cudaFree(memory));
    CHECK(counts().live_device_bytes == 0 && counts().peak_device_bytes == bytes);
}

static void work_is_counted(void) {
    int *values = device_bytes(400);
    OK(cudaMemset(values, 0, 400));
    OK(launch_add(values, 100, 1, 1, NULL));
    OK(launch_add(values, 100, 1, 1, NULL));
    OK(cudaFree(values));
    gpusim_counts now = counts();
    CHECK(now.kernel_launches == 2 && now.copies == 1 && now.queued_commands == 3);
    CHECK(now.lazy_loads == 1 && now.host_waits == 2);
    CHECK(now.allocations == 1 && now.live_objects == 0 && now.fallible_calls == 5);
    CHECK(now.kernel_bytes_read == 800 && now.kernel_bytes_written == 800);
    __typeof__(gpusim_read_count) *read_count = dlsym(RTLD_DEFAULT, "gpusim_read_count");
    CHECK(read_count("kernel_launches") == 2 && read_count("fallible_calls") == 5);
}

static void waits_are_counted_apart_from_polls(void) {
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    gate held;
    close_gate(&held, stream);
    OK(cudaEventRecord(event, stream));
    EXPECT(cudaStreamQuery(stream), cudaErrorNotReady);
    EXPECT(cudaEventQuery(event), cudaErrorNotReady);
    CHECK(counts().host_polls == 2 && counts().host_waits == 0);
    open_gate(&held);
    OK(cudaEventSynchronize(event));
    OK(cudaStreamSynchronize(stream));
    OK(cudaDeviceSynchronize());
    CHECK(counts().host_polls == 2 && counts().host_waits == 3);
}

static void trace_names_the_process_its_kernels_and_their_launches(void) {
    FILE *file = tmpfile();
    char text[4096] = "";
    CHECK(file);
    snprintf(text, sizeof text, "/proc/self/fd/%d", fileno(file));
    OK(setenv("GPUSIM_TRACE", text, 1));
    OK(setenv("RANK", "3", 1));
    OK(launch_empty(1, 1, NULL));
    OK(launch_empty(1, 1, NULL));
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    const char *launch = strstr(text, "\nlaunch ");
    CHECK(strstr(text, "process 3\nkernel ") == text && strstr(text, "handshake"));
    CHECK(launch && strstr(launch, "empty") && !strstr(launch + 1, "\nlaunch "));
    fclose(file);
}

static void only_the_chosen_call_fails(void) {
    OK(setenv("GPUSIM_FAIL_AT", "3", 1));
    int version;
    void *memory = device_bytes(1);
    OK(ncclGetVersion(&version));
    EXPECT(cudaFree(memory), cudaErrorUnknown);
    OK(cudaDeviceSynchronize());
    CHECK(counts().live_objects == 0);
}

static void blocked_and_spinning_work_holds_up_only_its_stream(void) {
    OK(preload_kernels());
    int *flags;
    OK(cudaMallocHost((void **)&flags, 2 * sizeof *flags));
    flags[0] = flags[1] = 0;
    gate held;
    close_gate(&held, new_stream());
    OK(launch_handshake(flags, new_stream()));
    while (!__atomic_load_n(&flags[0], __ATOMIC_ACQUIRE))
        pause_ms(1);
    cudaStream_t free_to_run = new_stream();
    OK(launch_empty(1, 1, free_to_run));
    OK(cudaStreamSynchronize(free_to_run));
    __atomic_store_n(&flags[1], 1, __ATOMIC_RELEASE);
    open_gate(&held);
    OK(cudaDeviceSynchronize());
}

/* The gate stands for a kernel that has started and runs for long. */
static void with_one_queue_a_waiting_command_holds_up_all_streams(void) {
    OK(setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1));
    OK(preload_kernels());
    cudaStream_t slow = new_stream(), waiting = new_stream(), other = new_stream();
    cudaEvent_t done = new_event();
    for (int waits_for_an_event = 0; waits_for_an_event < 2; waits_for_an_event++) {
        gate held;
        close_gate(&held, slow);
        OK(cudaEventRecord(done, slow));
        OK(launch_empty(1, 1, other));
        OK(cudaStreamSynchronize(other));
        OK(waits_for_an_event ? cudaStreamWaitEvent(waiting, done, 0) : launch_empty(1, 1, slow));
        OK(launch_empty(1, 1, other));
        pause_ms(50);
        EXPECT(cudaStreamQuery(other), cudaErrorNotReady);
        open_gate(&held);
        OK(cudaDeviceSynchronize());
    }
}

static void kernel_reads_of_host_memory_are_counted(void) {
    int *pinned, *device = device_bytes(256);
    OK(cudaMallocHost((void **)&pinned, 256));
    OK(launch_copy_16_bytes(pinned, device, NULL));
    OK(cudaDeviceSynchronize());
    CHECK(counts().kernel_host_reads == 0);
    OK(launch_add(pinned, 64, 1, 1, NULL));
    OK(cudaDeviceSynchronize());
    CHECK(counts().kernel_host_reads == 2);
}

static void graph_keeps_its_priorities_only_when_asked(void) {
    cudaStream_t urgent;
    cudaGraph_t graph;
    cudaGraphExec_t plain, with_priorities;
    OK(cudaStreamCreateWithPriority(&urgent, cudaStreamNonBlocking, -3));
    OK(launch_empty(1, 1, urgent));
    OK(cudaStreamBeginCapture(urgent, cudaStreamCaptureModeGlobal));
    OK(launch_empty(1, 1, urgent));
    OK(cudaStreamEndCapture(urgent, &graph));
    OK(cudaGraphInstantiate(&plain, graph, 0));
    OK(cudaGraphInstantiate(&with_priorities, graph, cudaGraphInstantiateFlagUseNodePriority));
    OK(cudaGraphLaunch(plain, NULL));
    CHECK(counts().kernel_launches_by_priority[0] == 1);
    OK(cudaGraphLaunch(with_priorities, NULL));
    CHECK(counts().kernel_launches_by_priority[3] == 2);
}

typedef struct extent {
    size_t begin, bytes;
} extent;

enum {
    ARENA = 200,
    WRITES = 24
};

static extent writes[WRITES], probe;
static size_t ordered_writes;

static void write_then_probe(void) {
    char *arena = device_bytes(ARENA);
    cudaStream_t writer = new_stream(), prober = new_stream();
    cudaEvent_t event = new_event();
    gate held;
    close_gate(&held, prober);
    for (size_t i = 0; i < WRITES; i++) {
        OK(cudaMemsetAsync(arena + writes[i].begin, 0, writes[i].bytes, writer));
        if (i + 1 == ordered_writes)
            OK(cudaEventRecord(event, writer));
    }
    OK(cudaStreamWaitEvent(prober, event, 0));
    OK(cudaMemsetAsync(arena + probe.begin, 0, probe.bytes, prober));
    OK(cudaStreamSynchronize(writer));
    open_gate(&held);
    OK(cudaStreamSynchronize(prober));
}

static extent draw_extent(unsigned *seed, size_t longest) {
    size_t bytes = 1 + (size_t)rand_r(seed) % longest;
    return (extent){(size_t)rand_r(seed) % (ARENA - bytes + 1), bytes};
}

static void races_are_exactly_the_unordered_overlaps(void) {
    for (unsigned trial = 0; trial < 100; trial++) {
        unsigned seed = trial;
        probe = draw_extent(&seed, 3);
        ordered_writes = (size_t)rand_r(&seed) % WRITES;
        bool races = false;
        for (size_t i = 0; i < WRITES; i++) {
            writes[i] = draw_extent(&seed, 30);
            races |= i >= ordered_writes && writes[i].begin < probe.begin + probe.bytes &&
                     probe.begin < writes[i].begin + writes[i].bytes;
        }
        outcome result = run_in_child(write_then_probe);
        CHECK(races ? strstr(result.errors, "gpusim: race") != NULL : result.status == 0);
    }
}

static void every_f16_and_bf16_value_survives_and_ties_go_to_even(void) {
    for (uint16_t bits = 0; bits < 0x7c00; bits++) {
        float value = sim_from_f16(bits), next = bits == 0x7bff ? 65536 : sim_from_f16(bits + 1);
        CHECK(sim_to_f16(-value) == (bits | 0x8000));
        CHECK(sim_to_f16((value + next) / 2) == bits + bits % 2);
        CHECK(sim_to_bf16(sim_from_bf16(bits)) == bits);
    }
    CHECK(sim_from_f16(1) == 0x1p-24F && sim_from_f16(0x7bff) == 65504);
    CHECK(sim_to_bf16(257) == 0x4380 && sim_to_bf16(259) == 0x4382);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(visible_devices_are_renumbered),
                                      CASE(streams_and_events_belong_to_a_device),
                                      CASE(large_memory_is_poisoned_and_cheap),
                                      CASE(work_is_counted),
                                      CASE(waits_are_counted_apart_from_polls),
                                      CASE(trace_names_the_process_its_kernels_and_their_launches),
                                      CASE(races_are_exactly_the_unordered_overlaps),
                                      CASE(only_the_chosen_call_fails),
                                      CASE(blocked_and_spinning_work_holds_up_only_its_stream),
                                      CASE(every_f16_and_bf16_value_survives_and_ties_go_to_even),
                                      CASE(with_one_queue_a_waiting_command_holds_up_all_streams),
                                      CASE(kernel_reads_of_host_memory_are_counted),
                                      CASE(graph_keeps_its_priorities_only_when_asked)};
    OK(unsetenv("CUDA_VISIBLE_DEVICES"));
    OK(unsetenv("GPUSIM_NCCL_VERSION"));
    const char *filter = argc > 1 ? argv[1] : NULL;
    int failures = run_cases(cases, COUNT(cases), filter);
    return failures + run_nccl_behaviour(filter) + run_split_behaviour(filter) != 0;
}
