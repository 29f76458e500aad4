/* gradsync_group_recover(): it regroups and resynchronises the ranks, again if more fail. */
#include "base/log.h"
#include "base/sized.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "core/group/group.h"
#include "core/recovery/recovery.h"
#include "core/reducer/reducer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- What the ranks compare ------------------------------------------------------------------ */

/* All that the ranks of a recovery must agree on, as text: the group's settings, the tensors, and
 * each reducer's options and tensors. A newcomer's is compared before the job is disturbed. */

static void add_line(FILE *out, char *item, const char *suffix) {
    gs_make_plain(item);
    fprintf(out, "%s%s\n", item, suffix);
}

static void write_items(FILE *out, const gradsync_group *group, const gs_tensor_list *tensors) {
    char item[2 * GRADSYNC_MAX_NAME_LENGTH], suffix[64];
    size_t reducers = 0, position = 0;
    snprintf(item, sizeof item, "memory = GRADSYNC_MEMORY_%s and GRADSYNC_PROFILE = %d",
             gs_backend_of(group)->device < 0 ? "HOST" : "CUDA", group->profile);
    add_line(out, item, "");
    for (size_t index = 0; index <= tensors->count; index++) {
        gs_tensor_list_describe(tensors, index, item, sizeof item);
        add_line(out, item, "");
    }
    snprintf(item, sizeof item, "%" PRIu64 " allocation(s)", group->last_allocation);
    add_line(out, item, "");
    for (const gs_allocation *each = group->allocations; each; each = each->next) {
        snprintf(item, sizeof item, "allocation %" PRIu64 " of %zu bytes", each->number,
                 each->bytes);
        add_line(out, item, "");
    }
    GS_FOR_COMMITTED(reducer, group)
    reducers++;
    snprintf(item, sizeof item, "%zu committed reducers", reducers);
    add_line(out, item, "");
    GS_FOR_COMMITTED(reducer, group) {
        snprintf(suffix, sizeof suffix, " in reducer %zu", position++);
        for (size_t index = 0; index < gs_reducer_num_items(reducer); index++) {
            gs_reducer_describe(reducer, index, item, sizeof item);
            add_line(out, item, suffix);
        }
    }
}

/* The text has a line for each item. The caller frees it. */
static gradsync_status describe_training(const gradsync_group *group, const gs_tensor_list *tensors,
                                         char **text) {
    size_t length;
    FILE *out = open_memstream(text, &length);
    if (out)
        write_items(out, group, tensors);
    /* A stream that has run out of memory shows it in any of these ways. */
    if (!out || (ferror(out) | fclose(out)) || !*text)
        return gs_out_of_memory("the description of the tensors");
    return GRADSYNC_OK;
}

static void copy_line(const void *lines, size_t index, char *text, size_t capacity) {
    const char *line = ((const char *const *)lines)[index];
    snprintf(text, capacity, "%.*s", (int)strcspn(line, "\n"), line);
}

/* Collective. Fails the group with MISMATCH unless all ranks have the same text. */
static gradsync_status compare_descriptions(gs_control *control, const char *text) {
    size_t count = 0;
    for (const char *at = text; *at; at++)
        count += *at == '\n';
    const char **lines = malloc((count + 1) * sizeof *lines);
    if (!lines)
        return gs_out_of_memory("comparing the ranks");
    lines[0] = text;
    for (size_t index = 1; index < count; index++)
        lines[index] = lines[index - 1] + strcspn(lines[index - 1], "\n") + 1;
    gradsync_status status =
        gs_require_agreement(control, "what to recover", count, copy_line, lines);
    free(lines);
    return status;
}

/* ---- Recovering ------------------------------------------------------------------------------ */

/* NCCL and the system may report another rank's death as an error of this one. So a rank tries a
 * few times before it takes itself for the cause. */
enum {
    MAX_ATTEMPTS = 32,
    MAX_OWN_FAILURES = 3,
    /* A failure that comes back at the same step, such as a slow rank's, is the program's. */
    MAX_RECOVERIES_IN_VAIN = 4
};

typedef struct recovering {
    gradsync_group *group;
    gs_elastic *elastic; /* NULL without min_workers */
    gradsync_stream stream;
    gs_tensor_list tensors;
    char *description;
    gs_replicas replicas;
    gs_state_ranges ranges;
    gs_replica_status *replica_status;
    gs_failure failure; /* the group's latest */
    bool is_final;      /* the attempt's failure cannot be mended by another */
} recovering;

static bool is_programs_doing(gradsync_status status) {
    return status == GRADSYNC_ERR_MISMATCH || status == GRADSYNC_ERR_ABORTED;
}

static gradsync_status check_tensors(const gs_tensor_list *tensors) {
    for (size_t index = 0; index < tensors->count; index++)
        if (tensors->of[index].sharded)
            return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                            "recover cannot take the sharded tensor \"%s\": a lost rank's shard "
                            "must come from a snapshot or a checkpoint",
                            tensors->of[index].name);
    return GRADSYNC_OK;
}

/* Makes every check that can refuse the call. */
static gradsync_status prepare(recovering *state, const gradsync_tensor *tensors, size_t count) {
    gradsync_group *group = state->group;
    bool captured;
    if (gs_control_is_part(gs_control_of(group)))
        return gs_error(GRADSYNC_ERR_UNSUPPORTED, "recover cannot take a group that was split off; "
                                                  "recover the whole job's group, and split again");
    if (group->open_operation && gs_group_check(group) == GRADSYNC_OK)
        GS_TRY(gs_group_check_between_steps(group, "recover"));
    /* A job that names nothing makes its tensors afterwards, and can load them only then. */
    if (count > 0 && group->training_state && group->training_state->kind == GS_STATE_LOST)
        return gs_error(GRADSYNC_ERR_PEER, GS_RESTART_ADVICE);
    GS_TRY(gs_group_is_capturing(group, state->stream, &captured));
    if (captured)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "recover blocks, so it cannot be captured in a graph");
    GS_TRY(gs_tensor_list_read(group, tensors, count, &state->tensors));
    GS_TRY(check_tensors(&state->tensors));
    GS_TRY(gs_reducers_check_recoverable(group));
    gs_allocations_renumber(group);
    GS_TRY(describe_training(group, &state->tensors, &state->description));
    GS_TRY(gs_replicas_list(group, &state->tensors, &state->replicas));
    GS_TRY(gs_state_ranges_list(&state->tensors, &state->ranges));
    GS_FOR_COMMITTED(reducer, group) {
        if (gs_state_ranges_find(&state->ranges, reducer))
            GS_TRY(gs_options_check_weights(&reducer->layout.options, "recovering its tensors"));
    }
    if (!state->elastic)
        return GRADSYNC_OK;
    GS_FOR_COMMITTED(reducer, group)
    reducer->is_named_as_state = gs_state_ranges_find(&state->ranges, reducer) != NULL;
    char *copy = strdup(state->description);
    if (!copy)
        return gs_out_of_memory("the description of the tensors");
    gs_agent_describe(state->elastic->agent, copy);
    return GRADSYNC_OK;
}

/* Lets the device come to rest, so that the reducers can tell how far it has really got. */
static gradsync_status come_to_rest(recovering *state) {
    gs_backend *backend = gs_backend_of(state->group);
    gradsync_status status = gs_group_wait(state->group);
    if (status == GRADSYNC_OK)
        status = backend->ops->wait(backend, state->stream);
    status = gs_group_return(state->group, status, state->stream);
    if (status != GRADSYNC_OK &&
        (!state->elastic || !gs_is_failure(status) || is_programs_doing(status)))
        return status;
    if (state->elastic)
        gs_wholeness_check(state->group, &state->ranges, status);
    if (status != GRADSYNC_OK) {
        state->failure = gs_failure_of(status, "%s", gradsync_last_error());
        gs_interrupt interrupt = gs_elastic_interrupt(state->elastic);
        gs_wait wait = gs_wait_start(gs_control_timeout(backend->control), &interrupt);
        GS_TRY(backend->ops->await_idle(backend, wait, state->stream));
    }
    gs_reducers_rewind(state->group);
    return GRADSYNC_OK;
}

static gradsync_status change_generation(recovering *state) {
    gs_place place;
    gs_generation *old;
    state->is_final = true;
    GS_TRY(gs_elastic_regroup(state->group, &place));
    state->is_final = false;
    /* What an excluded process holds is from a course of training that the job has left. */
    if (place.incarnation != state->elastic->place.incarnation) {
        state->replica_status->is_consistent = false;
        gs_replicas_drop_backups(&state->replicas);
    }
    const gs_job_history *history = &state->replica_status->history;
    state->replica_status->is_in_vain = state->failure.status != GRADSYNC_ERR_JOINED &&
                                        place.lost == history->lost &&
                                        place.joined == history->joined;
    GS_TRY(gs_elastic_enter(state->group, &place, &old));
    gs_reducers_move(state->group);
    gs_generation_close(old);
    return GRADSYNC_OK;
}

static gradsync_status resync_ranks(recovering *state, bool has_new_members) {
    gradsync_group *group = state->group;
    gs_control *control = gs_control_of(group);
    gs_backend *backend = gs_backend_of(group);
    void *scratch;
    GS_TRY(gs_operation_issue(group, (gs_call){.kind = GS_CALL_RECOVER}, NULL));
    /* The scratch memory is allocated while no transfer is queued. */
    GS_TRY(backend->ops->scratch(backend, &scratch));
    GS_TRY(compare_descriptions(control, state->description));
    if (has_new_members)
        GS_TRY(gs_allocations_attach(group));
    GS_TRY(gs_resync_ranks(group, &state->replicas, state->replica_status, &state->is_final,
                           state->stream));
    GS_TRY(gs_group_wait(group));
    return gs_control_barrier(control);
}

static gradsync_status attempt(recovering *state) {
    gradsync_group *group = state->group;
    state->is_final = true;
    GS_TRY(come_to_rest(state));
    bool regroups = state->elastic &&
                    (!state->elastic->place.is_member || gs_group_check(group) != GRADSYNC_OK);
    if (regroups)
        GS_TRY(change_generation(state));
    state->is_final = !state->elastic;
    /* A refusal here, such as of an unbound tensor, would leave the other ranks waiting. */
    gradsync_status status = resync_ranks(state, regroups);
    /* The replica status covers what the recovery itself has written. */
    if (state->elastic)
        group->training_state->count = 0;
    if (status != GRADSYNC_OK && !gs_is_failure(status))
        status = GRADSYNC_ERR_ABORTED;
    return gs_group_return(group, status, state->stream);
}

static gradsync_status repeat_attempts(recovering *state) {
    for (int attempts = 1, own_failures = 0;; attempts++) {
        gradsync_status status = attempt(state);
        own_failures += gs_is_local_failure(status);
        if (status == GRADSYNC_OK || state->is_final || is_programs_doing(status) ||
            attempts == MAX_ATTEMPTS || own_failures == MAX_OWN_FAILURES)
            return status;
    }
}

/* After a timeout the program may call again. Otherwise the others need not wait for this rank. */
static gradsync_status give_up(const recovering *state, gradsync_status status) {
    char message[GS_MESSAGE_SIZE];
    /* The waits know only that they were interrupted, and not the abort's reason. */
    if (status == GRADSYNC_ERR_ABORTED)
        (void)gs_elastic_check_abort(state->elastic);
    gs_save_error(message);
    if (status != GRADSYNC_ERR_TIMEOUT)
        gs_agent_resign(state->elastic->agent);
    /* A newcomer must not go on alone in its group of one. */
    gradsync_status earlier = gs_group_check(state->group);
    if (earlier == GRADSYNC_OK)
        gs_control_fail(gs_control_of(state->group), status, "%s", message);
    else if (strcmp(message, gradsync_last_error()) != 0)
        gs_log(GS_LOG_ERROR, gs_rank_info_of(state->group)->rank, "%s", message);
    return gs_error(status, "%s", message);
}

/* The abort makes a further call fail at once, which a TIMEOUT alone would not. */
static gradsync_status end_job(const recovering *state) {
    gs_failure failure = gs_failure_of(
        state->failure.status ? state->failure.status : GRADSYNC_ERR_TIMEOUT,
        "the job has failed %d times without a step between, and so ends; the last time: %s",
        MAX_RECOVERIES_IN_VAIN, state->failure.message.text);
    gradsync_group_abort(state->group, failure.message.text);
    gs_agent_resign(state->elastic->agent);
    return gs_error(failure.status, "%s", failure.message.text);
}

static gradsync_status recover_job(recovering *state, gradsync_recovery *report) {
    gs_elastic *elastic = state->elastic;
    gs_job_history *history = &elastic->own.history;
    gs_agent_take_newcomers(elastic->agent, false);
    (void)gs_admit_newcomer(state->group);
    gradsync_status status = repeat_attempts(state);
    gs_status_page *page = gs_control_status_page(gs_control_of(state->group));
    page->recovering_since = 0;
    page->awaited.text[0] = '\0';
    if (status != GRADSYNC_OK)
        return give_up(state, status);
    if (history->recoveries_in_vain >= MAX_RECOVERIES_IN_VAIN)
        return end_job(state);
    *report = (gradsync_recovery){.generation = elastic->place.changes,
                                  .lost = (int)(elastic->place.lost - history->lost),
                                  .joined = (int)(elastic->place.joined - history->joined)};
    history->lost = elastic->place.lost;
    history->joined = elastic->place.joined;
    gs_training_state *training = state->group->training_state;
    training->kind = history->must_load ? GS_STATE_LOST : GS_STATE_OF_JOB;
    free(training->named.of);
    training->named = state->ranges;
    state->ranges.of = NULL;
    elastic->admission.newcomer = 0;
    elastic->admission.polls = 0;
    elastic->admission.first_reducer = NULL;
    elastic->admission.has_graph = false;
    elastic->admission.sums.latest = 0;
    elastic->admission.has_stepped = elastic->admission.has_summed = false;
    gs_agent_take_newcomers(elastic->agent, true);
    gs_replacement_has_joined();
    gs_log(GS_LOG_INFO, gs_rank_info_of(state->group)->rank,
           "generation %" PRIu64 " has %d ranks; %d were lost, and %d joined", report->generation,
           gs_rank_info_of(state->group)->size, report->lost, report->joined);
    return GRADSYNC_OK;
}

gradsync_status gradsync_group_recover(gradsync_group *group, const gradsync_tensor *tensors,
                                       size_t num_tensors, gradsync_stream stream,
                                       gradsync_recovery *recovery) {
    if (!group || group->has_left || gs_control_is_forked_copy(gs_control_of(group)))
        return gs_group_check(group);
    if (recovery)
        GS_TRY(gs_check_output("gradsync_recovery", recovery));
    gs_replica_status whole = {.is_consistent = true};
    recovering state = {.group = group,
                        .elastic = group->elastic,
                        .stream = stream,
                        .replica_status = group->elastic ? &group->elastic->own : &whole};
    gradsync_recovery report = {0};
    gradsync_status status = prepare(&state, tensors, num_tensors);
    if (status == GRADSYNC_OK)
        status = state.elastic ? recover_job(&state, &report) : attempt(&state);
    else
        status = gs_group_return(group, status, GS_NO_STREAM);
    if (status == GRADSYNC_OK && recovery)
        gs_write_output(recovery, &report, sizeof report);
    gs_replicas_free(&state.replicas);
    gs_tensor_list_free(&state.tensors);
    free(state.ranges.of);
    free(state.description);
    return status;
}
