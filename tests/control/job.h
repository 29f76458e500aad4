/* Runs a job as forked processes, and collects what each of them ran into. */
#ifndef GRADSYNC_TESTS_CONTROL_JOB_H
#define GRADSYNC_TESTS_CONTROL_JOB_H

#include "base/system.h"
#include "bootstrap/bootstrap.h"
#include "control/control.h"
#include "harness/processes.h"

#include <criterion/criterion.h>
#include <stdatomic.h>

enum {
    /* What a loaded machine may add to a limit in seconds. Far less than the default timeout. */
    SLACK_S = 5
};

typedef struct outcome {
    gradsync_status status;
    char text[GS_MESSAGE_SIZE], log[2 * GS_MESSAGE_SIZE];
    double ended_at, destroy_s;
    gs_rank_info rank_info;
    atomic_bool has_ended;
} outcome;

/* In memory that all the processes share. */
typedef struct job_board {
    _Atomic double marked_at; /* when the event under test happened; at first, the start */
    atomic_int stage;
    outcome outcomes[MAX_PROCESSES];
} job_board;

typedef struct job {
    int size;
    double timeout_s; /* default 20 */
    /* By default a process joins by the id, with its index as its rank. */
    gradsync_status (*join)(int index, gs_control **control);
    gradsync_status (*body)(gs_control *control, int rank);
    gradsync_id id;
    job_board *shared;
    process_set processes;
} job;

/* Criterion gives each test a process of its own, so there is one. */
extern job the_job;

gradsync_status join_from_id(const gradsync_id *id, int rank, int size, double timeout_s,
                             gs_control **control);
gradsync_status join_from_env(double timeout_s, gs_control **control);

void job_prepare(job plan);
void job_spawn(int index);
void job_start(job plan);
/* Waits for all processes, and kills those that have stopped once the others are done. */
void job_finish(void);
void job_run(job plan);

void mark_time(void);
void reach_stage(int stage);
void await_stage(int stage);
void await_end_of(int index);
/* Inside a rank, where Criterion's assertions do not work. */
#define REQUIRE(condition) ((condition) ? (void)0 : requirement_failed(#condition, __LINE__))
_Noreturn void requirement_failed(const char *condition, int line);

gs_call step_call(uint64_t step);
void enter_steps(gs_control *control, uint64_t first, uint64_t last);
/* As a backend does when its peer never comes. */
gradsync_status wait_in_vain(gs_control *control);
/* As a rank does that is computing. */
gradsync_status watch_status(gs_control *control, double seconds);

/* Sets variables from words of the form NAME=value. */
void set_variables(const char *format, ...) GS_PRINTF(1);
void clear_launcher_variables(void);

const outcome *outcome_of(int index);
void expect_success(void);
/* The fragments are separated by '|'. */
void expect_text(const char *text, const char *fragments);
/* `within_s` is what users should see, and counts from the marked time. */
void expect_failure(int index, gradsync_status status, double within_s, const char *fragments);
/* The same words on every process but `except`, which may be -1. */
void expect_shared_failure(int except, gradsync_status status, double within_s,
                           const char *fragments);
int count_in(const char *text, const char *fragment);

#endif
