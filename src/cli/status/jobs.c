/* Putting a user's groups together into jobs. */
#include "base/portable.h"
#include "base/text.h"
#include "cli/status/status.h"

#include <stdlib.h>
#include <string.h>

/* ---- Which groups make a job ----------------------------------------------------------------- */

static const gs_status_page *page_of(const cli_group *group) {
    return group->pages[0].page;
}

/* A group with min_workers is the job's, in its latest generation. Any other job's is the largest
 * that has formed, and of those the first. */
static bool is_better_main(const cli_group *group, const cli_group *other) {
    const gs_status_page *a = page_of(group), *b = page_of(other);
    const double merits[][2] = {{a->place.job != 0, b->place.job != 0},
                                {!a->place.is_newcomer, !b->place.is_newcomer},
                                {(double)a->place.generation, (double)b->place.generation},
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
    return group == main_group || (page_of(main_group)->place.job != 0 &&
                                   page_of(group)->place.job == page_of(main_group)->place.job);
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
    return page_of(main_group)->place.job != 0 &&
           (is_generation_of(group, main_group) || group->failure.status != GRADSYNC_OK ||
            !has_process(main_group, group->pages[0].process));
}

/* ---- Merging --------------------------------------------------------------------------------- */

static bool is_same_process(const gs_rank_summary *a, const gs_rank_summary *b) {
    return a->identity.pid == b->identity.pid && a->identity.machine == b->identity.machine;
}

/* Threads share a process, so a rank's own number is tried first. */
int cli_job_find(const cli_job *job, const cli_group *group, int rank) {
    const gs_rank_summary *wanted = &group->ranks[rank];
    if (group == job->groups[0])
        return rank;
    if (wanted->identity.pid == 0)
        return -1;
    if (wanted->job_rank >= 0 && wanted->job_rank < job->size &&
        is_same_process(&job->ranks[wanted->job_rank], wanted))
        return wanted->job_rank;
    for (int index = 0; index < job->size; index++)
        if (is_same_process(&job->ranks[index], wanted))
            return index;
    return -1;
}

/* The call that is shown is the one in which the rank waits, or else its latest. Returns whether
 * that is now the one of `from`. */
static bool merge_rank(gs_rank_summary *into, const gs_rank_summary *from) {
    gs_activity *own = &into->activity;
    const gs_activity *other = &from->activity;
    bool takes_call =
        !own->is_recovering && (other->waited_s > own->waited_s ||
                                (own->waited_s == 0 && other->call_order > own->call_order));
    if (takes_call)
        into->position.last = from->position.last;
    if (other->step > 0 && (own->step == 0 || other->since_step_s < own->since_step_s)) {
        own->step = other->step;
        own->steps_per_s = other->steps_per_s;
        own->since_step_s = other->since_step_s;
    }
    into->position.calls += from->position.calls;
    own->call_order = gs_max(own->call_order, other->call_order);
    own->since_call_s = fminf(own->since_call_s, other->since_call_s);
    own->waited_s = fmaxf(own->waited_s, other->waited_s);
    own->wait_share = fminf(own->wait_share + other->wait_share, 1);
    if (own->gpu < 0)
        own->gpu = other->gpu;
    return takes_call;
}

static void add_group(cli_job *job, cli_group *group) {
    job->groups[job->num_groups++] = group;
    for (int rank = 0; rank < group->size; rank++) {
        int index = cli_job_find(job, group, rank);
        if (index >= 0 && merge_rank(&job->ranks[index], &group->ranks[rank]))
            job->call_groups[index] = group->name;
    }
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
    const char *start = slash ? slash + 1 : text;
    snprintf(command, capacity, "%.*s%s", (int)capacity - 4, start,
             strlen(start) > capacity - 4 ? "..." : "");
    gs_make_plain(command);
}

static bool has_ended(const cli_group *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (group->ranks[rank].contact != GS_CONTACT_UNKNOWN)
            return false;
    return true;
}

static cli_group *choose_main(cli_groups *groups) {
    cli_group *chosen = NULL;
    for (size_t i = 0; i < groups->count; i++) {
        cli_group *group = &groups->of[i];
        group->has_job |= has_ended(group);
        if (!group->has_job && (!chosen || is_better_main(group, chosen)))
            chosen = group;
    }
    return chosen;
}

bool cli_job_next(cli_groups *groups, cli_job *job) {
    cli_group *main_group = choose_main(groups);
    if (!main_group)
        return false;
    const gs_job_place *place = &page_of(main_group)->place;
    size_t size = (size_t)main_group->size;
    *job = (cli_job){.groups = cli_allocate(groups->count, sizeof(cli_group *)),
                     .num_groups = 1,
                     .size = main_group->size,
                     .full_size = place->seats > main_group->size ? place->seats : main_group->size,
                     .ranks = cli_allocate(size, sizeof *job->ranks),
                     .call_groups = cli_allocate(size, sizeof *job->call_groups),
                     .steps_per_s = NAN,
                     .recoveries = place->recoveries};
    job->groups[0] = main_group;
    main_group->has_job = true;
    memcpy(job->ranks, main_group->ranks, size * sizeof *job->ranks);
    for (size_t rank = 0; rank < size; rank++)
        job->call_groups[rank] = main_group->name;
    read_command(main_group->pages[0].process, job->command, sizeof job->command);
    for (size_t i = 0; i < groups->count; i++) {
        cli_group *group = &groups->of[i];
        if (group->has_job || !belongs_to(groups, group, main_group))
            continue;
        group->has_job = true;
        if (page_of(group)->place.is_newcomer && !has_process(main_group, group->pages[0].process))
            job->newcomer = page_of(group)->identity.pid;
        if (!is_outdated(group, main_group))
            add_group(job, group);
    }
    for (size_t rank = 0; rank < size; rank++)
        if (job->ranks[rank].activity.step > 0)
            job->steps_per_s = fmax(job->steps_per_s, job->ranks[rank].activity.steps_per_s);
    cli_job_diagnose(job);
    return true;
}

void cli_job_free(cli_job *job) {
    free((void *)job->groups);
    free(job->ranks);
    free((void *)job->call_groups);
}
