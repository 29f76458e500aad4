#include "job.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    REQUIREMENT_FAILED = 99
};

static const double hang_s = 60;

job the_job;

gradsync_status join_from_id(const gradsync_id *id, int rank, int size, double timeout_s,
                             gs_control **control) {
    gs_rendezvous rendezvous;
    *control = NULL;
    GS_TRY(gs_rendezvous_from_id(id, rank, size, &rendezvous));
    return gs_control_join(&rendezvous, timeout_s, NULL, control);
}

gradsync_status join_from_env(double timeout_s, gs_control **control) {
    gs_rendezvous rendezvous;
    *control = NULL;
    GS_TRY(gs_rendezvous_from_env(&rendezvous));
    return gs_control_join(&rendezvous, timeout_s, NULL, control);
}

static gradsync_status join_by_id(int index, gs_control **control) {
    return join_from_id(&the_job.id, index, the_job.size, the_job.timeout_s, control);
}

void job_prepare(job plan) {
    the_job = plan;
    the_job.timeout_s = plan.timeout_s ? plan.timeout_s : 20;
    the_job.join = plan.join ? plan.join : join_by_id;
    the_job.shared = shared_memory(sizeof *the_job.shared);
    cr_assert_eq(gs_id_create(true, &the_job.id), GRADSYNC_OK);
    clear_launcher_variables();
    mark_time();
}

static void run_rank(int index) {
    outcome *result = &the_job.shared->outcomes[index];
    gs_control *control = NULL;
    result->status = the_job.join(index, &control);
    if (control) {
        result->rank_info = *gs_control_rank_info(control);
        result->status = the_job.body ? the_job.body(control, result->rank_info.rank)
                                      : gs_control_barrier(control);
    }
    result->ended_at = gs_now();
    snprintf(result->text, sizeof result->text, "%s", result->status ? gradsync_last_error() : "");
    gs_control_destroy(control);
    result->destroy_s = gs_now() - result->ended_at;
    result->has_ended = true;
}

void job_spawn(int index) {
    the_job.processes.main = run_rank;
    process_start(&the_job.processes, index);
}

void job_start(job plan) {
    job_prepare(plan);
    for (int index = 0; index < plan.size; index++)
        job_spawn(index);
}

/* A test may kill a process, or have it exit with any other code. */
static bool has_failed(int index) {
    int how = the_job.processes.at[index].wait_status;
    return WIFSIGNALED(how) ? WTERMSIG(how) != SIGKILL : WEXITSTATUS(how) == REQUIREMENT_FAILED;
}

void job_finish(void) {
    process_set *processes = &the_job.processes;
    cr_expect(processes_await(processes, hang_s, has_failed), "the job hangs");
    for (int index = 0; index < MAX_PROCESSES; index++) {
        if (!processes->at[index].starts)
            continue;
        outcome *result = &the_job.shared->outcomes[index];
        process_kill(processes, index);
        read_captured(processes->at[index].log, result->log, sizeof result->log);
        cr_expect(!has_failed(index) && !strstr(result->log, "Sanitizer") &&
                      !strstr(result->log, "runtime error"),
                  "process %d ended with %#x: %s", index, processes->at[index].wait_status,
                  result->log);
    }
    processes_close(processes);
}

void job_run(job plan) {
    job_start(plan);
    job_finish();
}

void mark_time(void) {
    the_job.shared->marked_at = gs_now();
}

void reach_stage(int stage) {
    the_job.shared->stage = stage;
}

void await_stage(int stage) {
    while (the_job.shared->stage < stage)
        gs_sleep(0.002);
}

void await_end_of(int index) {
    while (!the_job.shared->outcomes[index].has_ended)
        gs_sleep(0.002);
}

void requirement_failed(const char *condition, int line) {
    fprintf(stderr, "line %d: %s is false; last error: %s\n", line, condition,
            gradsync_last_error());
    _exit(REQUIREMENT_FAILED);
}

gs_call step_call(uint64_t step) {
    return (gs_call){.kind = GS_CALL_EXCHANGE, .count = step, .loss_scale = 1};
}

void enter_steps(gs_control *control, uint64_t first, uint64_t last) {
    for (uint64_t step = first; step <= last; step++) {
        gs_call call = step_call(step);
        gs_control_enter(control, &call);
    }
}

gradsync_status wait_in_vain(gs_control *control) {
    for (gs_wait wait = {0};; gs_sleep(0.005))
        GS_TRY(gs_control_keep_waiting(control, &wait));
}

gradsync_status watch_status(gs_control *control, double seconds) {
    for (double end = gs_now() + seconds; gs_now() < end; gs_sleep(0.005))
        GS_TRY(gs_control_status(control));
    return GRADSYNC_OK;
}

void set_variables(const char *format, ...) {
    char words[1024], *rest;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words, sizeof words, format, arguments);
    va_end(arguments);
    for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        char *value = word + strcspn(word, "=");
        *value++ = '\0';
        setenv(word, value, 1);
    }
}

static bool is_launcher_variable(const char *entry) {
    static const char *const prefixes[] = {"RANK=",
                                           "WORLD_SIZE=",
                                           "LOCAL_",
                                           "MASTER_",
                                           "TORCHELASTIC_",
                                           "OMPI_",
                                           "PMI",
                                           "MPI_",
                                           "SLURM",
                                           "FLUX_",
                                           "PALS_",
                                           "MV2_",
                                           "MVP_",
                                           "JSM_",
                                           "ALPS_",
                                           "GRADSYNC_PORT=",
                                           "GRADSYNC_LAUNCHER=",
                                           "GRADSYNC_TOKEN=",
                                           "GRADSYNC_LOG=",
                                           "GRADSYNC_TIMEOUT="};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
        if (!strncmp(entry, prefixes[i], strlen(prefixes[i])))
            return true;
    }
    return false;
}

void clear_launcher_variables(void) {
    for (size_t i = 0; environ[i];) {
        char name[256];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(environ[i], "="), environ[i]);
        if (is_launcher_variable(environ[i]))
            unsetenv(name);
        else
            i++;
    }
}

const outcome *outcome_of(int index) {
    return &the_job.shared->outcomes[index];
}

void expect_success(void) {
    for (int index = 0; index < the_job.size; index++) {
        const outcome *result = outcome_of(index);
        cr_expect(result->has_ended && result->status == GRADSYNC_OK, "process %d: %s\n%s", index,
                  result->text, result->log);
    }
}

void expect_text(const char *text, const char *fragments) {
    while (*fragments) {
        size_t length = strcspn(fragments, "|");
        cr_expect(memmem(text, strlen(text), fragments, length), "\"%.*s\" is not in: %s",
                  (int)length, fragments, text);
        fragments += length + (fragments[length] == '|');
    }
}

void expect_failure(int index, gradsync_status status, double within_s, const char *fragments) {
    const outcome *result = outcome_of(index);
    double took_s = result->ended_at - the_job.shared->marked_at;
    cr_expect_eq(result->status, status, "process %d: %s: %s", index,
                 gradsync_status_name(result->status), result->text);
    cr_expect_leq(took_s, within_s + SLACK_S, "process %d took %.2f s", index, took_s);
    expect_text(result->text, fragments);
}

void expect_shared_failure(int except, gradsync_status status, double within_s,
                           const char *fragments) {
    for (int index = 0; index < the_job.size; index++) {
        if (index == except)
            continue;
        expect_failure(index, status, within_s, fragments);
        const char *text = outcome_of(index)->text, *first = outcome_of(except == 0)->text;
        cr_expect(strcmp(text, first) == 0, "\"%s\" is not \"%s\"", text, first);
        cr_expect_eq(count_in(outcome_of(index)->log, "error: "), 1, "%s", outcome_of(index)->log);
    }
}

int count_in(const char *text, const char *fragment) {
    int count = 0;
    for (text = strstr(text, fragment); text; text = strstr(text + 1, fragment))
        count++;
    return count;
}
