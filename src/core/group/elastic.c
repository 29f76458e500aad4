/* The part of a group with min_workers that outlasts its generations, and joins each of them. */
#include "core/group/group.h"

#include "base/portable.h"
#include "base/system.h"

#include <stdlib.h>

/* All members have just answered when they connect. One that has died since is found by this limit,
 * which grows with the group. */
static const double connecting_s = 3, connecting_per_rank_s = 0.02, first_connecting_s = 30;
/* With the election's own wait for a silent rank, this keeps its cost below 30 s. */
static const double silence_s = 20;

/* ---- Letting newcomers in -------------------------------------------------------------------- */

/* One or two queries may well come between an exchange and its update. */
enum {
    POLLS_OF_A_LOOP = 3
};

/* After this many steps without it, the first sum is taken for one that was made only once. */
enum {
    STEPS_OF_ANOTHER_LOOP = 32
};

static void announce(void *context, const gs_node *newcomer) {
    ((gs_elastic *)context)->admission.newcomer =
        (uint64_t)newcomer->pid << 32 | (uint32_t)newcomer->seat;
}

gradsync_status gs_admit_newcomer(const gradsync_group *group) {
    const gradsync_group *job = gs_whole_job_of(group);
    if (!job || !gs_newcomer_waits(job))
        return GRADSYNC_OK;
    /* The failure would end the save, so the newcomer waits for it. */
    if (job->snapshots && job->snapshots->is_saving(job))
        return GRADSYNC_OK;
    uint64_t newcomer = atomic_exchange(&job->elastic->admission.newcomer, 0);
    GS_TRY(gs_control_propagate(gs_control_of(group), gs_group_wait(group)));
    return gs_control_fail(gs_control_of(job), GRADSYNC_ERR_JOINED,
                           "process %d, started as rank %d, is waiting to join; call "
                           "gradsync_group_recover",
                           (int)(newcomer >> 32), (int)(uint32_t)newcomer);
}

static uint64_t buffer_of(const gs_write *sum) {
    return gs_mix((uintptr_t)sum->data, sum->bytes) | 1;
}

static bool is_in_next_loop(gs_sum_cycle *cycle, uint64_t buffer) {
    for (size_t index = 0; index < cycle->count && !cycle->rival; index++)
        if (cycle->seen[index] == buffer)
            cycle->rival = buffer;
    if (cycle->count < GS_MAX_SUMS_OF_A_STEP)
        cycle->seen[cycle->count++] = buffer;
    return buffer == cycle->rival && ++cycle->rivals_turns == STEPS_OF_ANOTHER_LOOP;
}

/* Records a sum, and tells whether it is the first of a step. */
static bool begins_step(gs_sum_cycle *cycle, uint64_t buffer) {
    uint64_t previous = cycle->latest;
    cycle->latest = buffer;
    if (previous && buffer != cycle->first && !is_in_next_loop(cycle, buffer))
        return false;
    cycle->first = buffer;
    cycle->last = previous;
    cycle->count = cycle->rival = 0;
    cycle->rivals_turns = 0;
    return true;
}

gradsync_status gs_admit_newcomer_before_call(const gradsync_group *group, const gs_write *sum,
                                              bool captured) {
    const gradsync_group *job = gs_whole_job_of(group);
    if (!job || group->training_state->is_in_checkpoint)
        return GRADSYNC_OK;
    gs_admission *admission = &job->elastic->admission;
    admission->has_graph |= captured && !admission->has_stepped;
    admission->has_summed |= sum != NULL;
    if (captured || admission->has_stepped)
        return GRADSYNC_OK;
    if (sum && gs_state_ranges_at(&group->training_state->named, sum->data, sum->bytes)) {
        if (!admission->sums_state)
            admission->sums.latest = 0;
        admission->sums_state = true;
        (void)begins_step(&admission->sums, buffer_of(sum));
    }
    if (admission->sums_state ||
        (sum ? !begins_step(&admission->sums, buffer_of(sum)) : admission->has_summed))
        return GRADSYNC_OK;
    return gs_admit_newcomer(group);
}

gradsync_status gs_admit_newcomer_after_sum(const gradsync_group *group, const gs_write *sum) {
    const gradsync_group *job = gs_whole_job_of(group);
    const gs_admission *admission = job ? &job->elastic->admission : NULL;
    if (!job || !sum->is_sum || !admission->sums_state || admission->has_stepped ||
        admission->has_graph || admission->sums.last != buffer_of(sum))
        return GRADSYNC_OK;
    return gs_admit_newcomer(group);
}

gradsync_status gs_admit_newcomer_if_polling(const gradsync_group *group) {
    if (!gs_newcomer_waits(group))
        return GRADSYNC_OK;
    gs_admission *admission = &group->elastic->admission;
    if (!pthread_equal(admission->caller, pthread_self()) || group->open_operation ||
        ++admission->polls < POLLS_OF_A_LOOP || gs_group_check_not_captured(group) != GRADSYNC_OK)
        return GRADSYNC_OK;
    return gs_admit_newcomer(group);
}

/* ---- Generations ----------------------------------------------------------------------------- */

static gradsync_status connect_members(const gs_elastic *elastic, const gs_place *place,
                                       bool is_recovering, double timeout_s,
                                       gs_interrupt *interrupt, gs_control **control) {
    gs_rendezvous rendezvous = place->rendezvous;
    rendezvous.place = elastic->start;
    rendezvous.place.generation = place->generation;
    rendezvous.place.recoveries = place->changes;
    rendezvous.place.is_newcomer = !place->is_member;
    rendezvous.place.is_recovering = is_recovering;
    double limit_s = (is_recovering ? connecting_s : first_connecting_s) +
                     connecting_per_rank_s * rendezvous.size;
    GS_TRY(gs_control_join(&rendezvous, fmin(limit_s, timeout_s), interrupt, control));
    gs_control_set_timeout(*control, timeout_s);
    gs_control_outlive_ranks(*control, silence_s);
    return GRADSYNC_OK;
}

static gradsync_status find_job(gs_elastic *elastic, gs_rendezvous rendezvous, gs_wait wait) {
    gs_status_file joining;
    rendezvous.place = elastic->start;
    GS_TRY(gs_status_file_open(&rendezvous, &joining));
    wait.shown = &joining.page->awaited;
    gradsync_status status = gs_agent_find_job(elastic->agent, wait, &elastic->place);
    gs_status_file_close(&joining);
    return status;
}

gradsync_status gs_elastic_join(const gs_settings *settings, const gs_rendezvous *rendezvous,
                                gs_wait wait, gs_elastic **joined, gs_control **control) {
    gs_elastic *elastic = *joined = calloc(1, sizeof *elastic);
    if (!elastic)
        return gs_out_of_memory("the group");
    elastic->settings = *settings;
    elastic->start = (gs_job_place){.job = gs_local_name(&rendezvous->key, 0) | 1,
                                    .seat = rendezvous->rank,
                                    .seats = rendezvous->size};
    GS_TRY(gs_agent_open(rendezvous, settings->config.min_workers,
                         (gs_agent_owner){elastic, announce}, &elastic->agent));
    GS_TRY(find_job(elastic, *rendezvous, wait));
    elastic->own.is_consistent = elastic->place.is_member;
    return connect_members(elastic, &elastic->place, false, wait.timeout_s, wait.interrupt,
                           control);
}

void gs_elastic_leave(gs_elastic *elastic) {
    if (elastic)
        gs_agent_close(elastic->agent);
    free(elastic);
}

void gs_elastic_record_abort(gs_elastic *elastic, const char *reason) {
    gs_abort_stage expected = GS_NOT_ABORTED;
    if (!atomic_compare_exchange_strong(&elastic->abort_stage, &expected, GS_ABORT_BEGUN))
        return;
    for (size_t i = 0; reason[i] && i + 1 < sizeof elastic->abort_reason; i++)
        elastic->abort_reason[i] = reason[i];
    elastic->abort_stage = GS_ABORT_RECORDED;
}

gradsync_status gs_elastic_check_abort(const gs_elastic *elastic) {
    if (elastic->abort_stage != GS_ABORT_RECORDED)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ABORTED, "rank %d aborted the group: %s",
                    gs_rank_info_of(elastic->group)->rank, elastic->abort_reason);
}

static bool is_interrupted(void *context) {
    const gs_elastic *elastic = context;
    return elastic->abort_stage == GS_ABORT_RECORDED ||
           gs_interrupt_is_requested(&elastic->group->interrupt);
}

gs_interrupt gs_elastic_interrupt(gs_elastic *elastic) {
    return (gs_interrupt){.interrupted = is_interrupted, .context = elastic};
}

gradsync_status gs_elastic_regroup(gradsync_group *group, gs_place *place) {
    gs_elastic *elastic = group->elastic;
    if (group->snapshots)
        group->snapshots->disconnect(group);
    gs_interrupt interrupt = gs_elastic_interrupt(elastic);
    gs_wait wait = gs_wait_start(gs_control_timeout(gs_control_of(group)), &interrupt);
    gs_status_page *page = gs_control_status_page(gs_control_of(group));
    page->recovering_since = gs_now();
    wait.shown = &page->awaited;
    return gs_agent_regroup(elastic->agent, wait, elastic->own.is_consistent, place);
}

gradsync_status gs_elastic_enter(gradsync_group *group, const gs_place *place,
                                 gs_generation **old) {
    gs_elastic *elastic = group->elastic;
    gs_interrupt interrupt = gs_elastic_interrupt(elastic);
    gs_control *control;
    gs_generation *next;
    GS_TRY(connect_members(elastic, place, true, gs_control_timeout(gs_control_of(group)),
                           &interrupt, &control));
    gs_control_status_page(control)->step = gs_control_status_page(gs_control_of(group))->step;
    gs_settings settings = elastic->settings;
    settings.same_device_as = gs_backend_of(group);
    GS_TRY(gs_generation_open(&settings, control, &group->interrupt, &next));
    /* Parts that a newcomer has split off its group of one must not train on alone. */
    if (gs_control_has_family(gs_control_of(group)))
        (void)gs_control_fail(gs_control_of(group), GRADSYNC_ERR_JOINED,
                              "this rank has joined the running job; split its group again");
    elastic->place = *place;
    group->splits = 0;
    *old = atomic_exchange(&group->generation, next);
    while (group->control_holders > 0)
        gs_sleep(1e-4);
    if (elastic->abort_stage == GS_ABORT_RECORDED)
        gs_control_abort(control, elastic->abort_reason);
    return GRADSYNC_OK;
}
