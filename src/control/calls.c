/* Logging a rank's calls, and waiting for the other ranks. */
#include "control/hub/hub.h"
#include "control/internal.h"
#include "net/net.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

/* ---- The last-call table --------------------------------------------------------------------- */

static size_t size_for(int ranks) {
    return (size_t)ranks * sizeof(gs_last_call_slot);
}

static gradsync_status refused(void) {
    return gs_error(errno == ENOMEM ? GRADSYNC_ERR_MEMORY : GRADSYNC_ERR_SYSTEM,
                    "cannot get shared memory for the control channel: %s", strerror(errno));
}

gradsync_status gs_last_call_table_create(int ranks, int *descriptor) {
    *descriptor = gs_shared_file_create("gradsync-calls", size_for(ranks));
    if (*descriptor < 0 && errno == EFBIG)
        return gs_error(GRADSYNC_ERR_MEMORY,
                        "cannot get shared memory for the control channel: %s; raise ulimit -f",
                        strerror(EFBIG));
    return *descriptor < 0 ? refused() : GRADSYNC_OK;
}

gradsync_status gs_last_call_table_map(gs_last_call_table *table, int descriptor, int ranks) {
    void *slots = mmap(NULL, size_for(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (slots == MAP_FAILED)
        return refused();
    *table = (gs_last_call_table){slots, ranks};
    return GRADSYNC_OK;
}

void gs_last_call_table_unmap(gs_last_call_table *table) {
    if (table->slots)
        munmap(table->slots, size_for(table->ranks));
    table->slots = NULL;
}

gs_call gs_last_call_of(const gs_last_call_table *table, int rank, const gs_call *reported) {
    bool is_known = table->slots && table->slots[rank].index > 0;
    return is_known ? gs_last_call_read(&table->slots[rank]) : *reported;
}

/* ---- Calls and waits ------------------------------------------------------------------------- */

/* A fast rank asks for a comparison this often, so that its history does not fill. */
enum {
    CALLS_BETWEEN_REQUESTS = GS_HISTORY_CALLS / 4
};

static const double recheck_s = 0.05;

void gs_control_set_timeout(gs_control *control, double timeout_s) {
    control->timeout_s = timeout_s;
}

double gs_control_timeout(gs_control *control) {
    return control->timeout_s;
}

void gs_control_outlive_ranks(gs_control *control, double silence_s) {
    pthread_mutex_lock(&control->lock);
    control->silence_s = silence_s;
    control->member.heard_at = gs_running_time();
    if (control->hub)
        gs_hub_expect_heartbeats(control->hub, silence_s);
    pthread_mutex_unlock(&control->lock);
}

void gs_control_set_interrupt(gs_control *control, gs_interrupt *interrupt) {
    control->interrupt = interrupt;
}

bool gs_control_abort_if_interrupted(gs_control *control) {
    if (gs_on_library_thread() || !gs_interrupt_is_requested(control->interrupt))
        return false;
    if (control->silence_s > 0) {
        if (control->failure.status == GRADSYNC_OK)
            control->is_leaving = true;
        (void)gs_control_fail(control, GRADSYNC_ERR_PEER,
                              "rank %d leaves the job: it was interrupted while it waited",
                              gs_own_job_rank(control));
        return true;
    }
    gradsync_status status = gs_interrupt_error(control->interrupt, gs_own_job_rank(control));
    (void)gs_control_fail(control, status, "%s", gradsync_last_error());
    return true;
}

static void ask_who_is_awaited(gs_control *control) {
    pthread_mutex_lock(&control->lock);
    if (control->rank_info.size > 1 && control->report.query_sent_at == 0) {
        control->report.queries++;
        control->report.query_sent_at = gs_running_time();
        gs_heartbeat_send(control);
    }
    pthread_mutex_unlock(&control->lock);
}

static gradsync_status fail_after_exit(gs_control *control) {
    char call[GS_CALL_TEXT_SIZE];
    pthread_mutex_lock(&control->lock);
    gs_hub_status hub_status = control->member.hub_status;
    pthread_mutex_unlock(&control->lock);
    return gs_control_fail(control, GRADSYNC_ERR_PEER,
                           "rank %d exited during %s, without destroying its group",
                           gs_job_rank(&control->rank_info, hub_status.exited_rank),
                           gs_call_describe(&hub_status.exited_after, call));
}

gradsync_status gs_control_keep_waiting(gs_control *control, gs_wait *wait) {
    gs_control_abort_if_interrupted(control);
    GS_TRY(gs_control_status(control));
    double now = gs_running_time(), exit_heard_at = control->member.exit_heard_at;
    wait->timeout_s = control->timeout_s;
    if (wait->started == 0)
        wait->started = now;
    gs_status_note_waiting(gs_control_status_page(control), now - wait->started);
    if (exit_heard_at > 0 &&
        now - fmax(wait->started, exit_heard_at) >= fmin(GS_AFTER_EXIT_S, wait->timeout_s))
        return fail_after_exit(control);
    if (gs_wait_left_s(wait) <= 0) {
        gs_failure failure = gs_failure_of(GRADSYNC_ERR_TIMEOUT,
                                           "timed out after %g s waiting for ", wait->timeout_s);
        return gs_failure_raise(control, &failure, true);
    }
    if (gs_wait_has_grown_long(wait))
        ask_who_is_awaited(control);
    return GRADSYNC_OK;
}

gradsync_status gs_wait_until(gs_control *control, bool (*is_done)(const gs_control *),
                              double started) {
    gs_wait wait = {.started = started};
    size_t moved = control->setup.moved;
    for (;;) {
        if (is_done(control))
            return GRADSYNC_OK;
        if (control->setup.moved != moved)
            wait = (gs_wait){0};
        moved = control->setup.moved;
        pthread_mutex_unlock(&control->lock);
        gradsync_status status = gs_control_keep_waiting(control, &wait);
        pthread_mutex_lock(&control->lock);
        if (is_done(control))
            return GRADSYNC_OK;
        GS_TRY(status);
        double now = gs_running_time();
        if (control->failure.status == GRADSYNC_OK)
            gs_condition_wait(&control->changed, &control->lock, now + recheck_s);
        gs_status_add_wait(gs_control_status_page(control), gs_running_time() - now);
    }
}

static bool has_wanted_agreement(const gs_control *control) {
    return control->calls.agreed >= control->report.wanted;
}

static void request_agreement(gs_control *control, uint64_t calls) {
    control->report.wanted = gs_max(control->report.wanted, calls);
    gs_member_serve(control, true);
}

static gradsync_status await_agreement(gs_control *control, uint64_t calls) {
    GS_TRY(gs_control_status(control));
    if (control->calls.agreed >= calls)
        return GRADSYNC_OK;
    pthread_mutex_lock(&control->lock);
    request_agreement(control, calls);
    gradsync_status status = gs_wait_until(control, has_wanted_agreement, 0);
    pthread_mutex_unlock(&control->lock);
    return status;
}

gradsync_status gs_control_confirm(gs_control *control) {
    return await_agreement(control, control->calls.history ? control->calls.history->count : 0);
}

static void record(gs_control *control, const gs_call *call) {
    uint64_t index = atomic_load_explicit(&control->calls.history->count, memory_order_relaxed) + 1;
    if (index - control->calls.agreed >= GS_HISTORY_CALLS &&
        await_agreement(control, index - CALLS_BETWEEN_REQUESTS) != GRADSYNC_OK)
        return;
    gs_history_put(control->calls.history, index, call, control->calls.hash);
    if (control->calls.last_calls.slots)
        gs_last_call_write(&control->calls.last_calls.slots[control->rank_info.rank], index, call);
    if (index % CALLS_BETWEEN_REQUESTS == 0) {
        pthread_mutex_lock(&control->lock);
        request_agreement(control, index);
        pthread_mutex_unlock(&control->lock);
    }
}

uint64_t gs_control_enter(gs_control *control, const gs_call *call) {
    control->calls.hash = gs_call_hash(control->calls.hash, call);
    gs_status_note_call(gs_control_status_page(control), call);
    if (control->calls.history && !control->process.is_forked_copy)
        record(control, call);
    return control->calls.hash;
}

void gs_control_add_progress(gs_control *control, uint64_t transfers) {
    atomic_fetch_add_explicit(&control->calls.progress, transfers, memory_order_relaxed);
}

/* ---- Set-up collectives ---------------------------------------------------------------------- */

/* Each begins once all ranks have announced their arrival at it. */

static bool is_released(const gs_control *control) {
    return control->member.hub_status.released >= control->setup.serial;
}

static gradsync_status run_setup(gs_control *control, gs_setup *setup) {
    GS_TRY(gs_control_status(control));
    if (control->rank_info.size == 1)
        return GRADSYNC_OK;
    pthread_mutex_lock(&control->lock);
    setup->serial = control->setup.serial + 1;
    setup->is_active = true;
    control->setup = *setup;
    gs_member_serve(control, true);
    gradsync_status status = gs_wait_until(control, is_released, 0);
    control->setup.is_active = false;
    *setup = control->setup;
    pthread_mutex_unlock(&control->lock);
    return status;
}

gradsync_status gs_control_barrier(gs_control *control) {
    return run_setup(control, &(gs_setup){.kind = GS_SETUP_BARRIER});
}

gradsync_status gs_control_broadcast(gs_control *control, void *data, size_t size) {
    return run_setup(
        control,
        &(gs_setup){.kind = GS_SETUP_BROADCAST, .size = size, .source = data, .target = data});
}

gradsync_status gs_control_gather(gs_control *control, const void *mine, size_t size, void *all) {
    if (size > GS_CHUNK_SIZE)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "cannot gather %zu bytes from each rank", size);
    if (control->rank_info.size == 1 && size > 0)
        memmove(all, mine, size);
    return run_setup(
        control, &(gs_setup){.kind = GS_SETUP_GATHER, .size = size, .source = mine, .target = all});
}

gradsync_status gs_control_sum(gs_control *control, uint64_t *value) {
    if (control->rank_info.size == 1)
        return gs_control_status(control);
    GS_TRY(gs_control_gather(control, value, sizeof *value, control->terms));
    for (int rank = 1; control->terms && rank < control->rank_info.size; rank++)
        *value += control->terms[rank];
    return gs_control_broadcast(control, value, sizeof *value);
}

gradsync_status gs_control_share_descriptor(gs_control *control, int *descriptor) {
    if (control->rank_info.machines > 1)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED, "a descriptor cannot be shared across machines");
    if (control->rank_info.rank == 0)
        return run_setup(control,
                         &(gs_setup){.kind = GS_SETUP_DESCRIPTOR, .descriptor = *descriptor});
    gs_setup setup = {.kind = GS_SETUP_DESCRIPTOR, .descriptor = -1};
    gradsync_status status = run_setup(control, &setup);
    if (status != GRADSYNC_OK) {
        gs_descriptor_close(&setup.descriptor);
        return status;
    }
    if (setup.descriptor < 0)
        return gs_control_fail(control, GRADSYNC_ERR_SYSTEM,
                               "rank %d has too many open files; raise `ulimit -n`",
                               gs_own_job_rank(control));
    *descriptor = setup.descriptor;
    return GRADSYNC_OK;
}
