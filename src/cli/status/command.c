/* `gradsync status`: shows this user's running jobs, as tables or as JSON. */
#include "base/portable.h"
#include "base/system.h"
#include "cli/status/status.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* In a job above the first size, the ranks of one state share a line if there are more than the
 * second. */
enum {
    LARGEST_FULL_TABLE = 32,
    RANKS_LISTED = 8,
    RANGES_LISTED = 4
};

static const double refresh_s = 1;

/* ---- States ---------------------------------------------------------------------------------- */

typedef enum state {
    RUNNING,
    WAITING,
    SILENT,
    LOST,
    UNSEEN,
    STATES
} state;

static const char *const state_names[UNSEEN] = {"running", "waiting", "silent", "lost"};

static state state_of(const gs_rank_summary *rank) {
    static const state of_contact[GS_CONTACTS] = {
        [GS_CONTACT_UNKNOWN] = UNSEEN, [GS_CONTACT_ANSWERS] = RUNNING, [GS_CONTACT_ABSENT] = SILENT,
        [GS_CONTACT_SILENT] = SILENT,  [GS_CONTACT_LOST] = LOST,       [GS_CONTACT_LEFT] = LOST};
    return rank->activity.waited_s > 0 ? WAITING : of_contact[rank->contact];
}

static const char *note_on(const gs_rank_summary *rank) {
    if (rank->contact == GS_CONTACT_ABSENT)
        return "has not joined";
    if (rank->contact == GS_CONTACT_LEFT)
        return "has left the group";
    return rank->activity.is_recovering ? "recovering" : NULL;
}

/* A single rank's steps make no call, and a rank that has not joined has made none. */
static gs_strbuf last_call_of(const cli_job *job, int index) {
    char text[GS_CALL_TEXT_SIZE];
    const gs_rank_summary *rank = &job->ranks[index];
    gs_strbuf call = {0};
    if (rank->contact == GS_CONTACT_ABSENT ||
        (job->size == 1 && rank->position.last.kind == GS_CALL_JOIN && rank->activity.step > 0))
        return call;
    gs_strbuf_add(&call, "%s", gs_call_describe(&rank->position.last, text));
    if (*job->call_groups[index])
        gs_strbuf_add(&call, " in group \"%s\"", job->call_groups[index]);
    return call;
}

/* ---- JSON ------------------------------------------------------------------------------------ */

static void json_field(const char *key, const char *text, double number) {
    printf(", \"%s\": ", key);
    cli_write_json_value(stdout, text, number);
}

static void json_rank(const cli_job *job, int index) {
    const gs_rank_summary *rank = &job->ranks[index];
    gs_strbuf call = last_call_of(job, index);
    const gs_activity *activity = &rank->activity;
    bool has_process = rank->identity.pid > 0;
    printf("{\"rank\": %d", rank->job_rank);
    json_field("host", has_process ? rank->identity.host : NULL, NAN);
    json_field("pid", NULL, has_process ? (double)rank->identity.pid : NAN);
    json_field("gpu", NULL, activity->gpu >= 0 ? (double)activity->gpu : NAN);
    json_field("state", state_names[state_of(rank)], 0);
    json_field("step", NULL, (double)activity->step);
    json_field("last_call", call.text[0] ? call.text : NULL, NAN);
    json_field("calls", NULL, (double)rank->position.calls);
    json_field("waited_s", NULL, round(activity->waited_s * 100.0) / 100);
    json_field("wait_share", NULL, round(activity->wait_share * 100.0) / 100);
    json_field("started_as", NULL, activity->seat >= 0 ? activity->seat : rank->job_rank);
    json_field("note", note_on(rank), NAN);
    putchar('}');
}

static void json_job(const cli_job *job) {
    printf("{\"size\": %d", job->size);
    json_field("full_size", NULL, job->full_size);
    json_field("command", job->command, 0);
    json_field("steps_per_s", NULL, job->steps_per_s);
    json_field("recoveries", NULL, (double)job->recoveries);
    json_field("most_awaited_rank", NULL,
               job->most_awaited >= 0 ? (double)job->ranks[job->most_awaited].job_rank : NAN);
    json_field("problem", job->problem.text[0] ? job->problem.text : NULL, NAN);
    fputs(", \"ranks\": [", stdout);
    for (int rank = 0, written = 0; rank < job->size; rank++) {
        if (state_of(&job->ranks[rank]) == UNSEEN)
            continue;
        fputs(written++ ? ", " : "", stdout);
        json_rank(job, rank);
    }
    fputs("]}", stdout);
}

/* ---- Tables ---------------------------------------------------------------------------------- */

enum {
    RANK,
    HOST,
    PROCESS,
    GPU,
    STATE,
    STEP,
    WAITED,
    LAST_CALL,
    COLUMNS
};

typedef struct row {
    char cells[COLUMNS][GS_CALL_TEXT_SIZE + GS_GROUP_NAME_SIZE + 48];
} row;

#define SET_CELL(made, column, ...)                                                                \
    snprintf((made)->cells[column], sizeof(made)->cells[column], __VA_ARGS__)

/* A job without a reducer shows its progress by its calls. */
static uint64_t progress_of(const cli_job *job, int rank) {
    return isnan(job->steps_per_s) ? job->ranks[rank].position.calls
                                   : job->ranks[rank].activity.step;
}

static row row_of_rank(const cli_job *job, int index) {
    const gs_rank_summary *rank = &job->ranks[index];
    const gs_activity *activity = &rank->activity;
    const char *note = note_on(rank);
    gs_strbuf call = last_call_of(job, index);
    row made = {0};
    bool has_moved = activity->seat >= 0 && activity->seat != rank->job_rank;
    SET_CELL(&made, RANK, has_moved ? "%d (was %d)" : "%d", rank->job_rank, activity->seat);
    SET_CELL(&made, HOST, "%s", rank->identity.host);
    SET_CELL(&made, STATE, "%s", state_names[state_of(rank)]);
    if (rank->identity.pid > 0)
        SET_CELL(&made, PROCESS, "%d", rank->identity.pid);
    if (activity->gpu >= 0)
        SET_CELL(&made, GPU, "%d", activity->gpu);
    if (progress_of(job, index) > 0)
        SET_CELL(&made, STEP, "%" PRIu64, progress_of(job, index));
    if (activity->waited_s > 0)
        SET_CELL(&made, WAITED, "%s", cli_duration(activity->waited_s).text);
    if (note)
        gs_strbuf_add(&call, "%s(%s)", call.text[0] ? " " : "", note);
    SET_CELL(&made, LAST_CALL, "%.*s", (int)sizeof *made.cells - 1, call.text);
    return made;
}

/* The rank that the others wait for always has a line of its own. */
static bool is_among(const cli_job *job, int rank, state wanted) {
    return rank >= 0 && rank < job->size && rank != job->most_awaited &&
           state_of(&job->ranks[rank]) == wanted;
}

/* Gives text such as "0-6,8-999". */
static gs_strbuf list_ranks(const cli_job *job, state wanted) {
    gs_strbuf list = {0};
    for (int rank = 0, ranges = 0; rank < job->size; rank++) {
        if (!is_among(job, rank, wanted))
            continue;
        bool is_first = !is_among(job, rank - 1, wanted);
        if (is_first && ranges++ == RANGES_LISTED) {
            gs_strbuf_add(&list, ",...");
            break;
        }
        if (is_first || !is_among(job, rank + 1, wanted))
            gs_strbuf_add(&list, "%s%d", !is_first ? "-" : ranges > 1 ? "," : "", rank);
    }
    return list;
}

/* The line has what its ranks share, their range of steps, and their longest wait. */
static row row_of_state(const cli_job *job, int first, int count) {
    state wanted = state_of(&job->ranks[first]);
    row made = row_of_rank(job, first);
    uint64_t lowest = UINT64_MAX, highest = 0;
    double waited_s = 0;
    for (int rank = first; rank < job->size; rank++) {
        if (!is_among(job, rank, wanted))
            continue;
        row other = row_of_rank(job, rank);
        for (int column = HOST; column < COLUMNS; column++)
            if (strcmp(made.cells[column], other.cells[column]) != 0)
                SET_CELL(&made, column, "*");
        lowest = gs_min(lowest, progress_of(job, rank));
        highest = gs_max(highest, progress_of(job, rank));
        waited_s = fmax(waited_s, job->ranks[rank].activity.waited_s);
    }
    SET_CELL(&made, RANK, "%.100s", list_ranks(job, wanted).text);
    SET_CELL(&made, STATE, "%d %s", count, state_names[wanted]);
    if (lowest < highest)
        SET_CELL(&made, STEP, "%" PRIu64 "-%" PRIu64, lowest, highest);
    if (waited_s > 0)
        SET_CELL(&made, WAITED, "%s", cli_duration(waited_s).text);
    return made;
}

static void print_rows(const row *rows, size_t count) {
    size_t widths[COLUMNS] = {0};
    for (size_t i = 0; i < count; i++)
        for (int column = 0; column < LAST_CALL; column++)
            widths[column] = gs_max(widths[column], strlen(rows[i].cells[column]));
    for (size_t i = 0; i < count; i++) {
        for (int column = 0; column < COLUMNS; column++) {
            const char *cell = rows[i].cells[column];
            printf("  %-*s", (int)widths[column], *cell ? cell : "-");
        }
        putchar('\n');
    }
}

static void print_ranks(const cli_job *job, bool lists_all) {
    int counts[STATES] = {0};
    bool has_line[STATES] = {0};
    for (int rank = 0; rank < job->size; rank++)
        counts[state_of(&job->ranks[rank])] += rank != job->most_awaited;
    row *rows = cli_allocate((size_t)job->size + 1, sizeof *rows);
    size_t count = 0;
    rows[count++] = (row){{"RANK", "HOST", "PID", "GPU", "STATE", "STEP", "WAITED", "LAST CALL"}};
    if (isnan(job->steps_per_s))
        SET_CELL(rows, STEP, "CALLS");
    for (int rank = 0; rank < job->size; rank++) {
        state own = state_of(&job->ranks[rank]);
        if (own == UNSEEN)
            continue;
        if (lists_all || counts[own] <= RANKS_LISTED || rank == job->most_awaited) {
            rows[count++] = row_of_rank(job, rank);
        } else if (!has_line[own]) {
            rows[count++] = row_of_state(job, rank, counts[own]);
            has_line[own] = true;
        }
    }
    print_rows(rows, count);
    free(rows);
    if (counts[UNSEEN] > 0)
        printf("  Not seen from here: rank(s) %s.\n", list_ranks(job, UNSEEN).text);
}

static void print_job(const cli_job *job, bool lists_all) {
    printf("%s\n  %d rank%s", job->command, job->size, job->size == 1 ? "" : "s");
    if (!isnan(job->steps_per_s))
        printf(job->steps_per_s < 100 ? ", %.3g steps/s" : ", %.0f steps/s", job->steps_per_s);
    printf(", %" PRIu64 " %s", job->recoveries, job->recoveries == 1 ? "recovery" : "recoveries");
    if (job->most_awaited >= 0)
        printf(", most awaited: rank %d", job->ranks[job->most_awaited].job_rank);
    fputs("\n\n", stdout);
    print_ranks(job, lists_all || job->size <= LARGEST_FULL_TABLE);
    printf("\n%s\n", job->problem.text[0] ? job->problem.text : "Nothing is wrong.");
}

/* ---- The command ----------------------------------------------------------------------------- */

typedef struct status_options {
    bool watches, is_json, lists_all;
} status_options;

static void show(const status_options *options) {
    cli_groups groups = cli_groups_read();
    if (options->is_json)
        fputs("{\"jobs\": [", stdout);
    else if (options->watches)
        fputs(isatty(STDOUT_FILENO) ? "\033[H\033[J" : "\n", stdout);
    int jobs = 0;
    for (cli_job job; cli_job_next(&groups, &job); cli_job_free(&job)) {
        if (jobs++ > 0)
            fputs(options->is_json ? ", " : "\n", stdout);
        if (options->is_json)
            json_job(&job);
        else
            print_job(&job, options->lists_all);
    }
    if (options->is_json)
        puts("]}");
    else if (jobs == 0)
        puts("No job of yours has a rank on this machine. A rank appears once it begins to join.");
    if (jobs == 0 && groups.cause != 0)
        cli_say("some of your processes could not be searched, as happens if they have another "
                "group id: %s",
                strerror(groups.cause));
    if (groups.other_versions > 0)
        cli_say("a job uses another version of gradsync; ask with that version's command");
    cli_groups_free(&groups);
    cli_flush_output();
}

int cli_status(int argc, char **argv) {
    status_options chosen = {0};
    const cli_option options[] = {
        {'w', "watch", NULL, "show it again every second, until Ctrl-C", .flag = &chosen.watches},
        {0, "json", NULL, "write one line of JSON", .flag = &chosen.is_json},
        {'a', "all", NULL, "give every rank of a large job its own line",
         .flag = &chosen.lists_all},
        {0}};
    const cli_syntax syntax = {
        "",
        "Shows what the ranks of your running jobs are doing, and what holds them up. Run it on "
        "any\nmachine of the job, as the user who started the job.",
        "  gradsync status\n"
        "  gradsync status --watch\n"
        "  srun --jobid 1234 --overlap -N 1 -n 1 gradsync status",
        .options = options};
    cli_parse(&syntax, argc, argv);
    for (;;) {
        double next = gs_now() + refresh_s;
        show(&chosen);
        if (!chosen.watches || ferror(stdout))
            return 0;
        gs_sleep(fmax(next - gs_now(), refresh_s / 10));
    }
}
