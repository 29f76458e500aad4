#include "nccl/kernel.h"

#include "base/portable.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    GARBAGE = 0x3c, /* finite in every floating-point type, so that no check for NaN finds it */
    GARBAGE_BYTES = 1 << 20
};

typedef struct span {
    uintptr_t begin, end;
    bool written;
    const task *call;
} span;

typedef SIM_LIST(span) span_list;

static void add_span(span_list *spans, const task *call, uintptr_t begin, uintptr_t end,
                     bool written) {
    if (begin < end)
        SIM_APPEND(*spans, (span){begin, end, written, call});
}

/* What a call in place both reads and writes is listed once [nccl.h, "In-place operations"]. */
static void add_spans(span_list *spans, const task *call, int rank) {
    uintptr_t input = (uintptr_t)call->input, output = (uintptr_t)call->output;
    uintptr_t input_end = input + call->input_bytes, output_end = output + call->output_bytes;
    size_t shard = (size_t)rank * call->bytes;
    add_span(spans, call, output, output_end, true);
    if (call->kind == REDUCE_SCATTER && output == input + shard) {
        add_span(spans, call, input, output, false);
        add_span(spans, call, output_end, input_end, false);
    } else if (call->kind == REDUCE_SCATTER || call->output_bytes == 0 ||
               input != output + (call->kind == ALL_GATHER ? shard : 0)) {
        add_span(spans, call, input, input_end, false);
    }
}

static int compare_spans(const void *first, const void *second) {
    const span *a = first, *b = second;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

static void refuse_overlap(const span *earlier, const span *later) {
    if (!earlier || earlier->end <= later->begin)
        return;
    if (sim_settings.allows_overlap && !task_is_collective(earlier->call) &&
        !task_is_collective(later->call))
        return;
    if (earlier->call == later->call)
        sim_violation("%s: the buffers overlap without being in place [NCCL User Guide, In-place "
                      "Operations]",
                      later->call->name);
    sim_violation("%s and %s of one group overlap at %p, where one of them writes; a group's calls "
                  "run in any order [enqueue.cc: collTaskAppend]",
                  earlier->call->name, later->call->name, (void *)later->begin);
}

/* A send to this rank whose receive has the same buffer copies nothing [enqueue.cc:
 * scheduleP2pTasksToPlan]. */
static bool is_sent_in_place(const task *send, const task *tasks, size_t count, int rank) {
    for (size_t i = 0; send->kind == SEND && send->peer == rank && i < count; i++)
        if (tasks[i].kind == RECEIVE && tasks[i].peer == rank && tasks[i].output == send->input &&
            tasks[i].bytes == send->bytes)
            return true;
    return false;
}

void kernel_check_buffers(const task *tasks, size_t count, int rank) {
    span_list spans = {0};
    for (size_t i = 0; i < count; i++)
        if (!is_sent_in_place(&tasks[i], tasks, count, rank))
            add_spans(&spans, &tasks[i], rank);
    if (spans.count > 1)
        qsort(spans.items, spans.count, sizeof *spans.items, compare_spans);
    const span *furthest[2] = {NULL, NULL}; /* read, written */
    for (size_t i = 0; i < spans.count; i++) {
        const span *each = &spans.items[i];
        refuse_overlap(furthest[true], each);
        if (each->written)
            refuse_overlap(furthest[false], each);
        if (!furthest[each->written] || furthest[each->written]->end < each->end)
            furthest[each->written] = each;
    }
    free(spans.items);
}

bound_task kernel_bind_task(const task *call, sim_run *run) {
    bound_task bound = {.call = call, .scalar = call->scalar};
    size_t size = reduce_type_size(call->type);
    if (call->output_bytes)
        bound.output = sim_run_touch(run, call->output, call->output_bytes, size, PTX_WRITE);
    bound.input = call->input_bytes
                      ? sim_run_touch(run, call->input, call->input_bytes, size, PTX_READ)
                      : bound.output;
    if (call->device_scalar)
        memcpy(&bound.scalar, sim_run_touch(run, call->device_scalar, size, size, PTX_READ), size);
    return bound;
}

static void spoil_output(const bound_task *bound) {
    if (bound->output)
        memset(bound->output, GARBAGE, gs_min(bound->call->output_bytes, GARBAGE_BYTES));
}

/* Only a kernel that waits reads the flag. It then passes on whatever its buffers hold, while later
 * kernels, whose data comes in time, give right results [device/primitives.h: checkAbort]. The
 * unkind choice is that one launch suffers, and that in place it spoils the peers' results too. */
void kernel_spoil_if_flagged(peer_mesh *mesh, const bound_task *tasks, size_t count) {
    if (!atomic_exchange(&mesh->spoils_a_launch, false))
        return;
    for (size_t i = 0; i < count; i++)
        spoil_output(&tasks[i]);
}

/* An aborted kernel skips its work and exits as usual [device/primitives.h: checkAbort]. Outputs
 * are then left as they were, or spoilt: either can fool a caller. Each kernel first polls
 * NCCL_SPINS_BEFORE_CHECK_ABORT times, so the delays of queued launches add up. */
void kernel_run(peer_mesh *mesh, const task *tasks, size_t count, sim_run *run) {
    bound_task *bound = sim_allocate(count * sizeof *bound);
    for (size_t i = 0; i < count; i++)
        bound[i] = kernel_bind_task(&tasks[i], run);
    bool right = !mesh_is_stopped(mesh) && run_collectives(mesh, bound, count) &&
                 run_transfers(mesh, bound, count);
    if (!right && mesh_is_stopped(mesh))
        poll(NULL, 0, sim_settings.nccl_abort_ms);
    for (size_t i = 0; !right && i < count; i++)
        if (gs_mix(run->seed, i) % 2)
            spoil_output(&bound[i]);
    kernel_spoil_if_flagged(mesh, bound, count);
    free(bound);
}
