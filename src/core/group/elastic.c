/* The part of a group with min_workers that outlasts its generations, and joins each of them. */
#include "core/group/group.h"

#include "base/system.h"

#include <stdlib.h>

/* All members have just answered when they connect. One that has died since is found by this limit,
 * which grows with the group. */
static const double connecting_s = 3, connecting_per_rank_s = 0.02, first_connecting_s = 30;

static void announce(void *context, const gs_node *newcomer) {
    const gradsync_group *group = ((gs_elastic *)context)->group;
    gs_control_fail(gs_group_hold_control(group), GRADSYNC_ERR_JOINED,
                    "process %d, started as rank %d, is waiting to join; call "
                    "gradsync_group_recover",
                    newcomer->pid, newcomer->seat);
    gs_group_release_control(group);
}

static gradsync_status connect_members(const gs_place *place, double limit_s, double timeout_s,
                                       gs_interrupt *interrupt, gs_control **control) {
    limit_s += connecting_per_rank_s * place->rendezvous.size;
    gradsync_status status =
        gs_control_join(&place->rendezvous, fmin(limit_s, timeout_s), interrupt, control);
    if (status == GRADSYNC_OK)
        gs_control_set_timeout(*control, timeout_s);
    return status;
}

gradsync_status gs_elastic_join(const gs_settings *settings, const gs_rendezvous *rendezvous,
                                gs_wait wait, gs_elastic **joined, gs_control **control) {
    gs_elastic *elastic = *joined = calloc(1, sizeof *elastic);
    if (!elastic)
        return gs_out_of_memory("the group");
    elastic->settings = *settings;
    elastic->seats = rendezvous->size;
    GS_TRY(gs_agent_open(rendezvous, settings->config.min_workers,
                         (gs_agent_owner){elastic, announce}, &elastic->agent));
    GS_TRY(gs_agent_find_job(elastic->agent, wait, &elastic->place));
    elastic->has_consistent_state = elastic->place.is_member;
    return connect_members(&elastic->place, first_connecting_s, wait.timeout_s, wait.interrupt,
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
    gs_interrupt interrupt = gs_elastic_interrupt(elastic);
    gs_wait wait = gs_wait_start(gs_control_timeout(gs_control_of(group)), &interrupt);
    return gs_agent_regroup(elastic->agent, wait, place);
}

gradsync_status gs_elastic_enter(gradsync_group *group, const gs_place *place,
                                 gs_generation **old) {
    gs_elastic *elastic = group->elastic;
    gs_interrupt interrupt = gs_elastic_interrupt(elastic);
    gs_control *control;
    gs_generation *next;
    GS_TRY(connect_members(place, connecting_s, gs_control_timeout(gs_control_of(group)),
                           &interrupt, &control));
    gs_settings settings = elastic->settings;
    settings.same_device_as = gs_backend_of(group);
    GS_TRY(gs_generation_open(&settings, control, &group->interrupt, &next));
    elastic->place = *place;
    group->splits = 0;
    *old = atomic_exchange(&group->generation, next);
    while (group->control_holders > 0)
        gs_sleep(1e-4);
    if (elastic->abort_stage == GS_ABORT_RECORDED)
        gs_control_abort(control, elastic->abort_reason);
    return GRADSYNC_OK;
}
