/* Finding what holds a job up, and saying it in a sentence. */
#include "base/text.h"
#include "cli/status/status.h"

#include <stdlib.h>

/* Shorter waits, and shorter pauses between calls, are part of any job. */
static const double long_wait_s = 1, long_pause_s = 10;
/* A rank is the most awaited once the others wait for it for the first share of the time, and is a
 * problem at the second. */
static const double awaited_share = 0.1, slow_share = 0.25;

enum {
    SEATS_NAMED = 8
};

#define SAY(job, ...) gs_strbuf_add(&(job)->problem, __VA_ARGS__)

cli_text cli_duration(double seconds) {
    cli_text made;
    if (seconds < 120)
        snprintf(made.text, sizeof made.text, "%.*f s", seconds < 10, seconds);
    else
        snprintf(made.text, sizeof made.text, "%.0f min", seconds / 60);
    return made;
}

static int count_ranks(const gs_rank_summary *ranks, int size, gs_contact contact) {
    int count = 0;
    for (int rank = 0; rank < size; rank++)
        count += ranks[rank].contact == contact;
    return count;
}

static const gs_rank_summary *longest_waiting(const gs_rank_summary *ranks, int size) {
    const gs_rank_summary *found = ranks;
    for (int rank = 1; rank < size; rank++)
        if (ranks[rank].activity.waited_s > found->activity.waited_s)
            found = &ranks[rank];
    return found;
}

static double longest_wait_s(const gs_rank_summary *ranks, int size) {
    return longest_waiting(ranks, size)->activity.waited_s;
}

static const gs_job_place *place_of(const cli_job *job) {
    return &job->groups[0]->pages[0].page->place;
}

/* ---- Failures and recoveries ----------------------------------------------------------------- */

/* Each of these explains one kind of trouble, and returns whether the job has it. */

static bool explain_stop(cli_job *job) {
    int silent = count_ranks(job->ranks, job->size, GS_CONTACT_SILENT);
    if (silent == 0 || count_ranks(job->ranks, job->size, GS_CONTACT_ANSWERS) > 0)
        return false;
    SAY(job, "Every rank%s is stopped.", silent < job->size ? " on this machine" : "");
    return true;
}

static bool explain_recovery(cli_job *job) {
    const cli_group *group = job->groups[0];
    gradsync_status status = group->failure.status;
    bool is_recovering = status != GRADSYNC_OK && group->awaited.text[0];
    for (int rank = 0; rank < job->size; rank++)
        is_recovering |= job->ranks[rank].activity.is_recovering;
    bool can_recover = place_of(job)->job != 0 && status != GRADSYNC_ERR_MISMATCH &&
                       status != GRADSYNC_ERR_ABORTED;
    if (!can_recover || (!is_recovering && status == GRADSYNC_OK))
        return false;
    if (place_of(job)->is_newcomer)
        SAY(job, "This process is joining a running job");
    else if (is_recovering)
        SAY(job, "The job has been recovering for %s",
            cli_duration(longest_wait_s(job->ranks, job->size)).text);
    else
        SAY(job, "The job is about to recover");
    if (group->awaited.text[0])
        SAY(job, ", and waits for %s", group->awaited.text);
    if (status == GRADSYNC_ERR_JOINED)
        SAY(job, ". A new process is joining");
    else if (status != GRADSYNC_OK)
        SAY(job, ". The failure: %s", group->failure.message.text);
    SAY(job, ".");
    return true;
}

static bool explain_failure(cli_job *job) {
    for (size_t i = 0; i < job->num_groups; i++) {
        if (job->groups[i]->failure.status != GRADSYNC_OK) {
            SAY(job, "The job has failed: %s.", job->groups[i]->failure.message.text);
            return true;
        }
    }
    return false;
}

static void name_lost_seats(cli_job *job) {
    bool *is_taken = cli_allocate((size_t)job->full_size, sizeof *is_taken);
    int taken = 0;
    for (int rank = 0; rank < job->size; rank++) {
        int seat = job->ranks[rank].activity.seat;
        if (seat >= 0 && seat < job->full_size) {
            is_taken[seat] = true;
            taken++;
        }
    }
    for (int seat = 0, named = 0; taken == job->size && seat < job->full_size; seat++)
        if (!is_taken[seat] && named++ < SEATS_NAMED)
            SAY(job, named == 1 ? ", started as rank %d" : ", %d", seat);
    if (taken == job->size && job->full_size - job->size > SEATS_NAMED)
        SAY(job, " and others");
    free(is_taken);
}

static bool explain_loss(cli_job *job) {
    if (place_of(job)->is_newcomer) {
        SAY(job, "This process is joining a running job.");
        return true;
    }
    if (job->size == job->full_size)
        return false;
    SAY(job, "The job has lost %d of its %d ranks", job->full_size - job->size, job->full_size);
    name_lost_seats(job);
    if (job->newcomer)
        SAY(job, "; process %d is preparing to join", (int)job->newcomer);
    SAY(job, ".");
    return true;
}

/* ---- Waits ----------------------------------------------------------------------------------- */

/* What the groups in which a rank has waited long show. */
typedef struct waits {
    const gs_rank_summary *furthest; /* in a group that waits for the marked ranks */
    const cli_group *without_cause;  /* one in which no rank is seen to be behind */
    int waiter, awaited;             /* a rank that waits for one that itself waits, or -1 */
    bool has_ended; /* a wait still shows, although the awaited rank has just come */
} waits;

static bool has_running_rank(const cli_group *group) {
    for (const gs_rank_summary *rank = group->ranks; rank < group->ranks + group->size; rank++)
        if (rank->contact == GS_CONTACT_ANSWERS && rank->activity.waited_s < long_wait_s / 2)
            return !group->awaited.text[0];
    return false;
}

/* A rank that is behind because it waits in another group is no cause. */
static void mark_causes(cli_job *job, cli_group *group, waits *found) {
    const gs_rank_summary *furthest = gs_mark_awaited(group->ranks, group->size);
    bool is_late = longest_wait_s(group->ranks, group->size) >= long_wait_s, has_cause = false;
    for (int rank = 0; rank < group->size; rank++) {
        const gs_rank_summary *own = &group->ranks[rank];
        int index = own->is_awaited ? cli_job_find(job, group, rank) : -1;
        if (index < 0 || !(is_late || own->contact == GS_CONTACT_SILENT))
            continue;
        has_cause = true;
        if (job->ranks[index].activity.waited_s < long_wait_s) {
            job->ranks[index].is_awaited = true;
            job->most_awaited = job->most_awaited < 0 ? index : job->most_awaited;
            found->furthest = is_late ? furthest : found->furthest;
        } else if (own->activity.waited_s == 0) {
            found->awaited = index;
            found->waiter = cli_job_find(job, group, (int)(furthest - group->ranks));
        }
    }
    if (is_late && !has_cause && has_running_rank(group))
        found->has_ended = true;
    else if (is_late && !has_cause)
        found->without_cause = group;
}

static void name_waiting_rank(cli_job *job, int index) {
    char text[GS_CALL_TEXT_SIZE];
    const gs_rank_summary *rank = &job->ranks[index];
    gs_describe_rank(&job->problem, rank->job_rank, &rank->identity);
    SAY(job, " is in %s", gs_call_describe(&rank->position.last, text));
}

static void describe_unseen_cause(cli_job *job, const cli_group *group) {
    if (group->awaited.text[0])
        SAY(job, "%s.", group->awaited.text);
    else if (count_ranks(group->ranks, group->size, GS_CONTACT_UNKNOWN) > 0)
        SAY(job, "ranks that cannot be seen from this machine.");
    else
        SAY(job, "%s.",
            gs_describe_awaited(group->ranks, group->size,
                                longest_waiting(group->ranks, group->size), "")
                .text);
}

static bool explain_wait(cli_job *job) {
    waits found = {.waiter = -1, .awaited = -1};
    for (size_t i = 0; i < job->num_groups; i++)
        mark_causes(job, job->groups[i], &found);
    double waited_s = longest_wait_s(job->ranks, job->size);
    if (job->most_awaited >= 0) {
        if (waited_s > 0)
            SAY(job, "The job has waited %s for ", cli_duration(waited_s).text);
        else
            SAY(job, "The job will wait for ");
        SAY(job, "%s.", gs_describe_awaited(job->ranks, job->size, found.furthest, "").text);
    } else if (found.without_cause) {
        SAY(job, "The job has waited %s for ", cli_duration(waited_s).text);
        describe_unseen_cause(job, found.without_cause);
    } else if (found.waiter >= 0 && !found.has_ended) {
        SAY(job, "The ranks have waited %s for each other in different groups: ",
            cli_duration(waited_s).text);
        name_waiting_rank(job, found.waiter);
        SAY(job, ", but ");
        name_waiting_rank(job, found.awaited);
        SAY(job, ". All ranks must make their calls in one order.");
    }
    return job->problem.text[0];
}

/* ---- Slowness -------------------------------------------------------------------------------- */

static bool explain_pause(cli_job *job) {
    double pause_s = INFINITY;
    for (const gs_rank_summary *rank = job->ranks; rank < job->ranks + job->size; rank++)
        if (rank->contact == GS_CONTACT_ANSWERS)
            pause_s =
                fmin(pause_s, fminf(rank->activity.since_call_s, rank->activity.since_step_s));
    if (isinf(pause_s) || pause_s < long_pause_s || job->steps_per_s > 0)
        return false;
    SAY(job, "No rank has made a call for %s, so the time goes into the program's own work.",
        cli_duration(pause_s).text);
    return true;
}

/* The rank that waits least is the one that the others wait for. Returns by how much. */
static double find_most_awaited(cli_job *job) {
    double least = INFINITY, total = 0;
    int count = 0, found = -1;
    for (int rank = 0; rank < job->size; rank++) {
        if (job->ranks[rank].contact != GS_CONTACT_ANSWERS)
            continue;
        double share = job->ranks[rank].activity.wait_share;
        found = share < least ? rank : found;
        least = fmin(least, share);
        total += share;
        count++;
    }
    double share = count > 1 ? (total - least) / (count - 1) - least : 0;
    job->most_awaited = share >= awaited_share ? found : -1;
    return share;
}

static void explain_speed(cli_job *job) {
    if (job->size == job->full_size && explain_pause(job))
        return;
    double share = find_most_awaited(job);
    if (explain_loss(job) || share < slow_share)
        return;
    const gs_rank_summary *slow = &job->ranks[job->most_awaited];
    SAY(job, "The other ranks spend %.0f%% of their time waiting for ", 100 * share);
    gs_describe_rank(&job->problem, slow->job_rank, &slow->identity);
    SAY(job, ".");
}

void cli_job_diagnose(cli_job *job) {
    job->most_awaited = -1;
    for (int rank = 0; rank < job->size; rank++)
        job->ranks[rank].is_awaited = false;
    if (!explain_stop(job) && !explain_recovery(job) && !explain_failure(job) && !explain_wait(job))
        explain_speed(job);
    gs_make_plain(job->problem.text);
}
