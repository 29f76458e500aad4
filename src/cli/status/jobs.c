/* Putting groups together into jobs, and finding what holds a job up. */
#include "base/text.h"
#include "cli/status/status.h"

#include <stdlib.h>
#include <string.h>

/* Shorter waits, and shorter pauses between calls, are part of any job. */
static const double long_wait_s = 1, long_pause_s = 10;
/* A rank is named once the others wait for it for the first share of the time, and is called slow
 * at the second. */
static const double awaited_share = 0.05, slow_share = 0.25;

cli_text cli_duration(double seconds) {
    cli_text made;
    if (seconds < 120)
        snprintf(made.text, sizeof made.text, "%.*f s", seconds < 10, seconds);
    else
        snprintf(made.text, sizeof made.text, "%.0f min", seconds / 60);
    return made;
}

/* ---- Which groups make a job ----------------------------------------------------------------- */

static const gs_status_page *page_of(const cli_group *group) {
    return group->pages[0].page;
}

static int count_ranks(const gs_rank_summary *ranks, int size, gs_contact contact) {
    int count = 0;
    for (int rank = 0; rank < size; rank++)
        count += ranks[rank].contact == contact;
    return count;
}

/* A group with min_workers is the job's, in its latest generation. Any other job's is the largest
 * that has formed, and of those the first. */
static bool is_better_main(const cli_group *group, const cli_group *other) {
    const gs_status_page *a = page_of(group), *b = page_of(other);
    const double merits[][2] = {{a->job != 0, b->job != 0},
                                {!a->is_newcomer, !b->is_newcomer},
                                {(double)a->generation, (double)b->generation},
                                {group->size, other->size},
                                {a->group != 0, b->group != 0}};
    for (size_t i = 0; i < sizeof merits / sizeof *merits; i++)
        if (merits[i][0] != merits[i][1])
            return merits[i][0] > merits[i][1];
    return a->created_at < b->created_at;
}

static bool has_process(const cli_group *group, pid_t process) {
    for (size_t i = 0; i < group->num_pages; i++)
        if (group->pages[i].process == process)
            return true;
    return false;
}

/* This includes newcomers, and processes that the job has gone on without. */
static bool is_generation_of(const cli_group *group, const cli_group *main_group) {
    return group == main_group ||
           (page_of(main_group)->job != 0 && page_of(group)->job == page_of(main_group)->job);
}

static bool is_in_job(const cli_groups *groups, const cli_group *main_group, pid_t process) {
    for (size_t i = 0; i < groups->count; i++)
        if (is_generation_of(&groups->of[i], main_group) && has_process(&groups->of[i], process))
            return true;
    return false;
}

static bool belongs_to(const cli_groups *groups, const cli_group *group,
                       const cli_group *main_group) {
    for (size_t i = 0; i < group->num_pages; i++)
        if (!is_in_job(groups, main_group, group->pages[i].process))
            return false;
    return true;
}

/* A job that recovers leaves failed groups behind until the program closes them. */
static bool is_outdated(const cli_group *group, const cli_group *main_group) {
    return group != main_group && page_of(main_group)->job != 0 &&
           (is_generation_of(group, main_group) || group->failure.text[0] ||
            !has_process(main_group, group->pages[0].process));
}

/* ---- Merging --------------------------------------------------------------------------------- */

static bool is_same_process(const gs_rank_summary *a, const gs_rank_summary *b) {
    return a->identity.pid == b->identity.pid && a->identity.machine == b->identity.machine;
}

/* Threads share a process, so a rank's own number is tried first. Returns -1 if it is unknown. */
static int find_in_job(const cli_job *job, const gs_rank_summary *rank) {
    if (rank->identity.pid == 0)
        return -1;
    if (rank->job_rank >= 0 && rank->job_rank < job->size &&
        is_same_process(&job->ranks[rank->job_rank], rank))
        return rank->job_rank;
    for (int index = 0; index < job->size; index++)
        if (is_same_process(&job->ranks[index], rank))
            return index;
    return -1;
}

/* The call that is shown is the one in which the rank waits, or else its latest. */
static void merge_rank(gs_rank_summary *into, const gs_rank_summary *from) {
    gs_activity *own = &into->activity;
    const gs_activity *other = &from->activity;
    if (other->waited_s > own->waited_s ||
        (own->waited_s == 0 && from->position.calls > 0 && other->since_call_s < own->since_call_s))
        into->position.last = from->position.last;
    if (other->step > 0 && (own->step == 0 || other->since_step_s < own->since_step_s)) {
        own->step = other->step;
        own->steps_per_s = other->steps_per_s;
        own->since_step_s = other->since_step_s;
    }
    own->since_call_s = fminf(own->since_call_s, other->since_call_s);
    own->waited_s = fmaxf(own->waited_s, other->waited_s);
    own->wait_share = fminf(own->wait_share + other->wait_share, 1);
    if (own->gpu < 0)
        own->gpu = other->gpu;
}

/* Afterwards the group's ranks go by their numbers in the job. */
static void merge_group(cli_job *job, cli_group *group) {
    for (gs_rank_summary *rank = group->ranks; rank < group->ranks + group->size; rank++) {
        int index = find_in_job(job, rank);
        if (index < 0)
            continue;
        rank->job_rank = job->ranks[index].job_rank;
        merge_rank(&job->ranks[index], rank);
    }
}

/* ---- What holds the job up ------------------------------------------------------------------- */

typedef enum delay_kind {
    NO_DELAY,
    BY_WAITING_RANK, /* or by the transfer; another group may show the cause */
    BY_RUNNING_RANK,
    BY_SILENT_RANK,
    BY_FAILURE
} delay_kind;

typedef struct delay {
    delay_kind kind;
    const cli_group *group;
    double waited_s;
    int awaited; /* the first such rank, as an index of the job's; or -1 */
} delay;

static delay find_delay(const cli_job *job, const cli_group *group) {
    delay found = {.group = group, .awaited = -1};
    bool *is_awaited = cli_allocate((size_t)group->size, sizeof *is_awaited);
    gs_find_awaited(group->ranks, group->size, is_awaited);
    for (int rank = group->size - 1; rank >= 0; rank--) {
        found.waited_s = fmax(found.waited_s, group->ranks[rank].activity.waited_s);
        if (is_awaited[rank])
            found.awaited = find_in_job(job, &group->ranks[rank]);
    }
    free(is_awaited);
    bool cause_runs = found.awaited >= 0 && job->ranks[found.awaited].activity.waited_s == 0;
    if (group->failure.text[0])
        found.kind = BY_FAILURE;
    else if (count_ranks(group->ranks, group->size, GS_CONTACT_SILENT) > 0)
        found.kind = BY_SILENT_RANK;
    else if (found.waited_s >= long_wait_s)
        found.kind = cause_runs ? BY_RUNNING_RANK : BY_WAITING_RANK;
    return found;
}

static void describe_failure(cli_job *job, const delay *found) {
    int recovering = 0;
    for (int rank = 0; rank < job->size; rank++)
        recovering += job->ranks[rank].activity.is_recovering;
    if (recovering > 0)
        gs_strbuf_add(&job->problem, "The job has been recovering for %s from this failure: %s.",
                      cli_duration(found->waited_s).text, found->group->failure.text);
    else
        gs_strbuf_add(&job->problem, "The job has failed: %s.", found->group->failure.text);
}

static void describe_delay(cli_job *job, const delay *found) {
    const cli_group *group = found->group;
    int unknown = count_ranks(group->ranks, group->size, GS_CONTACT_UNKNOWN);
    if (found->waited_s > 0)
        gs_strbuf_add(&job->problem, "The job has waited %s for ",
                      cli_duration(found->waited_s).text);
    else
        gs_strbuf_add(&job->problem, "The job cannot go on without ");
    if (unknown == 0 || found->kind == BY_SILENT_RANK)
        gs_strbuf_add(&job->problem, "%s.",
                      gs_describe_awaited(group->ranks, group->size, "").text);
    else if (page_of(group)->group == 0)
        gs_strbuf_add(&job->problem, "its %d ranks to meet; this machine has %d of them.",
                      group->size, group->size - unknown);
    else
        gs_strbuf_add(&job->problem, "ranks that cannot be seen from this machine.");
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

static void conclude(cli_job *job, const cli_group *main_group, const delay *worst) {
    double share = find_most_awaited(job), pause_s = INFINITY;
    for (const gs_rank_summary *rank = job->ranks; rank < job->ranks + job->size; rank++) {
        if (rank->activity.step > 0)
            job->steps_per_s = fmax(job->steps_per_s, rank->activity.steps_per_s);
        if (rank->contact == GS_CONTACT_ANSWERS)
            pause_s =
                fmin(pause_s, fminf(rank->activity.since_call_s, rank->activity.since_step_s));
    }
    if (page_of(main_group)->is_newcomer) {
        gs_strbuf_add(&job->problem, "This process waits to be let into a running job.");
    } else if (worst->kind == BY_FAILURE) {
        job->most_awaited = -1;
        describe_failure(job, worst);
    } else if (worst->kind != NO_DELAY) {
        job->most_awaited = worst->awaited;
        describe_delay(job, worst);
    } else if (job->size < job->full_size) {
        gs_strbuf_add(&job->problem,
                      "The job has lost %d of its %d ranks, with no replacement yet.",
                      job->full_size - job->size, job->full_size);
    } else if (pause_s >= long_pause_s && !(job->steps_per_s > 0)) {
        gs_strbuf_add(
            &job->problem,
            "No rank has made a call for %s, so the time goes into the program's own work.",
            cli_duration(pause_s).text);
    } else if (share >= slow_share) {
        const gs_rank_summary *slow = &job->ranks[job->most_awaited];
        gs_strbuf_add(&job->problem, "The other ranks spend %.0f%% of their time waiting for ",
                      100 * share);
        gs_describe_rank(&job->problem, slow->job_rank, &slow->identity);
        gs_strbuf_add(&job->problem, ".");
    }
    gs_make_plain(job->problem.text);
}

/* ---- Jobs ------------------------------------------------------------------------------------ */

/* The program goes by its name alone, so that its first arguments fit. */
static void read_command(pid_t process, char *command, size_t capacity) {
    char text[4096];
    snprintf(text, sizeof text, "/proc/%d/cmdline", (int)process);
    FILE *file = fopen(text, "re");
    size_t length = file ? fread(text, 1, sizeof text - 1, file) : 0;
    if (file)
        fclose(file);
    text[length] = '\0';
    const char *slash = strrchr(text, '/');
    for (size_t i = 0; i + 1 < length; i++)
        if (!text[i])
            text[i] = ' ';
    snprintf(command, capacity, "%.*s", (int)capacity - 1, slash ? slash + 1 : text);
    gs_make_plain(command);
}

static cli_group *choose_main(cli_groups *groups) {
    cli_group *main_group = NULL;
    for (size_t i = 0; i < groups->count; i++) {
        cli_group *group = &groups->of[i];
        group->has_job |= count_ranks(group->ranks, group->size, GS_CONTACT_UNKNOWN) == group->size;
        if (!group->has_job && (!main_group || is_better_main(group, main_group)))
            main_group = group;
    }
    return main_group;
}

bool cli_job_next(cli_groups *groups, cli_job *job) {
    cli_group *main_group = choose_main(groups);
    if (!main_group)
        return false;
    const gs_status_page *page = page_of(main_group);
    *job = (cli_job){.size = main_group->size,
                     .full_size = page->seats > main_group->size ? page->seats : main_group->size,
                     .ranks = cli_allocate((size_t)main_group->size, sizeof *job->ranks),
                     .steps_per_s = NAN,
                     .recoveries = page->recoveries};
    memcpy(job->ranks, main_group->ranks, (size_t)job->size * sizeof *job->ranks);
    read_command(main_group->pages[0].process, job->command, sizeof job->command);

    bool *is_current = cli_allocate(groups->count, sizeof *is_current);
    for (size_t i = 0; i < groups->count; i++) {
        cli_group *group = &groups->of[i];
        if (group->has_job || !belongs_to(groups, group, main_group))
            continue;
        group->has_job = true;
        is_current[i] = !is_outdated(group, main_group);
        if (is_current[i] && group != main_group)
            merge_group(job, group);
    }
    delay worst = find_delay(job, main_group);
    for (size_t i = 0; i < groups->count; i++) {
        delay found = is_current[i] ? find_delay(job, &groups->of[i]) : worst;
        if (found.kind > worst.kind || (found.kind == worst.kind && found.kind != BY_FAILURE &&
                                        found.waited_s > worst.waited_s))
            worst = found;
    }
    free(is_current);
    conclude(job, main_group, &worst);
    return true;
}
