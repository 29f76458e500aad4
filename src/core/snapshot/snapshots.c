/* A group's snapshots through its generations: connecting the ranks, waiting for the threads, and
 * ending them. */
#include "core/snapshot/snapshot.h"

#include "base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- The process's exit ---------------------------------------------------------------------- */

static atomic_bool is_exiting;
static atomic_int running_threads, running_saves;
static _Atomic pid_t watched_process;

void gs_snapshot_thread_begin(void) {
    running_threads++;
}

void gs_snapshot_thread_end(void) {
    running_threads--;
}

void gs_count_running_saves(int change) {
    running_saves += change;
}

bool gs_snapshots_must_stop(void *snapshots) {
    const gs_snapshots *self = snapshots;
    return is_exiting || self->is_stopping || gs_control_status(self->control) != GRADSYNC_OK;
}

/* The CUDA runtime frees pinned memory in an exit handler, which runs after this one. */
static void stop_threads_at_exit(void) {
    if (watched_process != getpid())
        return;
    if (running_saves > 0)
        gs_log(GS_LOG_ERROR, 0,
               "the process exits while a snapshot is being saved, so the file may not be written; "
               "call gradsync_snapshot_wait or gradsync_group_destroy first");
    is_exiting = true;
    for (double deadline = gs_now() + 1; running_threads > 0 && gs_now() < deadline;)
        gs_sleep(1e-3);
}

/* ---- Connecting ------------------------------------------------------------------------------ */

gradsync_status gs_snapshots_all_gather(const gs_snapshots *self, const void *own, size_t bytes,
                                        void **all) {
    if (!(*all = calloc((size_t)self->ranks, bytes)))
        return gs_out_of_memory("comparing the ranks' snapshots");
    GS_TRY(gs_control_gather(self->control, own, bytes, self->rank == 0 ? *all : NULL));
    return gs_control_broadcast(self->control, *all, (size_t)self->ranks * bytes);
}

static int by_machine_and_rank(const void *left, const void *right) {
    const gs_rank_on_machine *a = left, *b = right;
    if (a->machine != b->machine)
        return a->machine < b->machine ? -1 : 1;
    return (int)(a->rank - b->rank);
}

static gradsync_status find_servers(gs_snapshots *self) {
    gs_digest nonce;
    gs_id own = {.machine = self->servers.own.machine};
    GS_TRY(gs_digest_random(&nonce));
    GS_TRY(gs_control_broadcast(self->control, &nonce, sizeof nonce));
    self->servers.key = gs_control_derive_key(self->control, &nonce);
    GS_TRY(gs_server_open(self, &self->server, &own.port));
    if (own.port)
        own.addresses = gs_addresses_of_machine();
    gradsync_id encoded = gs_id_encode(&own);
    GS_TRY(gs_snapshots_all_gather(self, &encoded, sizeof encoded, (void **)&self->servers.of));
    gs_rank_on_machine place = {own.machine, self->rank};
    GS_TRY(gs_snapshots_all_gather(self, &place, sizeof place, (void **)&self->by_machine));
    qsort(self->by_machine, (size_t)self->ranks, sizeof place, by_machine_and_rank);
    return GRADSYNC_OK;
}

/* What an excluded process holds is from a course of training that the job has left. */
static void forget_if_excluded(gs_snapshots *self) {
    const gs_elastic *elastic = self->group->elastic;
    if (!elastic || elastic->place.incarnation == self->incarnation)
        return;
    self->incarnation = elastic->place.incarnation;
    self->slots[0].id = self->slots[1].id = 0;
    self->save.outcome = GS_SAVE_REPORTED;
}

static gradsync_status connect_ranks(gs_snapshots *self) {
    const gs_rank_info *place = gs_rank_info_of(self->group);
    self->connection++;
    self->control = gs_control_of(self->group);
    self->rank = place->rank;
    self->ranks = place->size;
    self->is_stopping = false;
    self->servers.own = gs_identity_of(&(gs_rendezvous){.rank = place->rank, .size = place->size});
    forget_if_excluded(self);
    GS_TRY(find_servers(self));
    GS_TRY(gs_copier_open(self));
    GS_TRY(gs_survey_run(self));
    return gs_save_share_outcome(self);
}

static gs_snapshots *snapshots_in_this_process(const gradsync_group *group) {
    gs_snapshots *self = (gs_snapshots *)group->snapshots;
    return self && self->process == getpid() ? self : NULL;
}

static void disconnect(gradsync_group *group) {
    gs_snapshots *self = snapshots_in_this_process(group);
    if (!self || !self->control)
        return;
    self->is_stopping = true;
    self->unbegun = gs_next_snapshot_id(self);
    gs_save_end(self);
    gs_copier_close(self);
    gs_server_close(self->server);
    free(self->servers.of);
    free(self->by_machine);
    self->server = NULL;
    self->servers.of = NULL;
    self->by_machine = NULL;
    self->control = NULL;
}

static bool is_saving(const gradsync_group *group) {
    return gs_save_state_of((gs_snapshots *)group->snapshots).stage != GS_SAVE_ENDED;
}

static gradsync_status await_save(gradsync_group *group) {
    gs_snapshots *self = snapshots_in_this_process(group);
    if (!self || !self->save.slot)
        return GRADSYNC_OK;
    return gs_snapshots_await(self, (gs_awaited){.save = GS_SAVE_ENDED}, NULL);
}

static void close_snapshots(gradsync_group *group) {
    gs_snapshots *self = snapshots_in_this_process(group);
    if (!self)
        return;
    gs_save_complete(self);
    disconnect(group);
    gs_slot_free(gs_backend_of(group), &self->slots[0]);
    gs_slot_free(gs_backend_of(group), &self->slots[1]);
    gs_tensor_list_free(&self->given);
    pthread_cond_destroy(&self->changed);
    free(self->survey.holders);
    free(self->copies);
    free(self);
    group->snapshots = NULL;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

gradsync_status gs_snapshots_check_call(const gradsync_group *group, const char *call,
                                        gradsync_stream stream) {
    bool captured = false;
    GS_TRY(gs_group_check_between_steps(group, call));
    GS_TRY(gs_group_check_has_state(group, call));
    if (group->snapshots && !snapshots_in_this_process(group))
        return gs_error(GRADSYNC_ERR_ORDER,
                        "%s is refused: the group's snapshots belong to the process that this one "
                        "was forked from",
                        call);
    GS_TRY(stream == GS_NO_STREAM ? gs_group_check_not_captured(group)
                                  : gs_group_is_capturing(group, stream, &captured));
    if (captured)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "%s works on the host, so a graph cannot capture it", call);
    return GRADSYNC_OK;
}

gradsync_status gs_snapshots_of(gradsync_group *group, gs_snapshots **self) {
    if ((*self = (gs_snapshots *)group->snapshots))
        return GRADSYNC_OK;
    if (!(*self = malloc(sizeof **self)))
        return gs_out_of_memory("the snapshots");
    **self = (gs_snapshots){.hooks = {disconnect, close_snapshots, is_saving, await_save},
                            .group = group,
                            .process = getpid(),
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    gs_condition_init(&(*self)->changed);
    group->snapshots = &(*self)->hooks;
    if (atomic_exchange(&watched_process, getpid()) != getpid())
        (void)atexit(stop_threads_at_exit);
    return GRADSYNC_OK;
}

gradsync_status gs_snapshots_begin(gs_snapshots *self, gs_call_kind kind) {
    gs_group_note_checkpoint(self->group, true);
    GS_TRY(gs_operation_issue(self->group, (gs_call){.kind = (uint8_t)kind}, NULL));
    /* Ranks whose earlier calls differ have garbage in their tensors. */
    GS_TRY(gs_control_barrier(gs_control_of(self->group)));
    return self->control ? GRADSYNC_OK : connect_ranks(self);
}

gradsync_status gs_snapshots_return(const gradsync_group *group, gradsync_status status,
                                    gradsync_stream stream) {
    if (group)
        gs_group_note_checkpoint(group, false);
    return gs_group_return(group, status, stream);
}

/* ---- Waiting --------------------------------------------------------------------------------- */

/* The ranks add up a word with these fields, until none of them is busy. */
enum {
    BUSY_AT = 0,
    FLAG_AT = 16,
    SAVING_AT = 32,
    PROGRESS_AT = 33,
    COUNT_MASK = 0xffff
};

_Static_assert(GRADSYNC_MAX_RANKS <= COUNT_MASK, "a field holds a count of ranks");

static const double round_s = 0.05, nap_s = 1e-4;

static bool is_copying(const gs_snapshots *self, gs_awaited awaited) {
    return awaited.copies && self->copier.slot;
}

static uint64_t await_own_work(gs_snapshots *self, gs_awaited awaited) {
    gs_backend *backend = gs_backend_of(self->group);
    for (double deadline = gs_now() + round_s;; gs_sleep(nap_s)) {
        gs_save_state save = gs_save_state_of(self);
        bool is_busy = is_copying(self, awaited) || save.stage < awaited.save;
        if (is_busy && gs_now() < deadline)
            continue;
        uint64_t progress = backend->ops->count_transfers(backend).completed +
                            self->copier.client.progress + save.progress;
        return (uint64_t)is_busy << BUSY_AT | (uint64_t)(save.stage != GS_SAVE_ENDED) << SAVING_AT |
               progress << PROGRESS_AT;
    }
}

static gradsync_status check_own_wait(gs_snapshots *self, gs_awaited awaited, gs_wait *wait) {
    gs_save_state state = gs_save_state_of(self);
    gs_strbuf what = {0};
    if (is_copying(self, awaited)) {
        state.failing_rank = self->copier.client.failing_rank;
        state.error = self->copier.client.error;
    }
    if (state.error)
        gs_strbuf_add(&what, "a snapshot's bytes from rank %d: %s",
                      gs_job_rank(gs_rank_info_of(self->group), state.failing_rank),
                      state.error == EBADMSG ? "they arrive damaged" : strerror(state.error));
    else
        gs_strbuf_add(&what, is_copying(self, awaited) ? "the copies of a snapshot"
                                                       : "the save of a snapshot");
    return gs_wait_check(wait, gs_own_job_rank(self->control), what.text);
}

gradsync_status gs_snapshots_await(gs_snapshots *self, gs_awaited awaited, bool *flag) {
    gs_wait wait = {0};
    uint64_t sum, progress = UINT64_MAX;
    for (;;) {
        uint64_t own = sum = await_own_work(self, awaited) | (uint64_t)(flag && *flag) << FLAG_AT;
        GS_TRY(gs_control_sum(self->control, &sum));
        if ((sum >> BUSY_AT & COUNT_MASK) == 0)
            break;
        if (sum >> PROGRESS_AT != progress)
            wait = gs_wait_start(gs_control_timeout(self->control), NULL);
        progress = sum >> PROGRESS_AT;
        gs_control_abort_if_interrupted(self->control);
        if (own >> BUSY_AT & 1)
            GS_TRY(check_own_wait(self, awaited, &wait));
    }
    if (flag)
        *flag = sum >> FLAG_AT & COUNT_MASK;
    if (awaited.copies && gs_latest_is_current(self) && self->group->elastic)
        self->group->elastic->own.history.snapshot = self->latest->digest;
    if (!self->save.slot || sum >> SAVING_AT & 1)
        return GRADSYNC_OK;
    gs_save_end(self);
    return gs_save_share_outcome(self);
}

static gradsync_status await_all(gradsync_group *group) {
    gs_snapshots *self;
    GS_TRY(gs_snapshots_check_call(group, "snapshot_wait", GS_NO_STREAM));
    GS_TRY(gs_snapshots_of(group, &self));
    GS_TRY(gs_snapshots_begin(self, GS_CALL_SNAPSHOT_WAIT));
    GS_TRY(gs_snapshots_await(self, (gs_awaited){true, GS_SAVE_ENDED}, NULL));
    return gs_save_report(self);
}

gradsync_status gradsync_snapshot_wait(gradsync_group *group) {
    return gs_snapshots_return(group, await_all(group), GS_NO_STREAM);
}
