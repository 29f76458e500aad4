/* What the files of `gradsync status` share. */
#ifndef GRADSYNC_CLI_STATUS_STATUS_H
#define GRADSYNC_CLI_STATUS_STATUS_H

#include "cli/common/common.h"
#include "control/status.h"

/* ---- Groups ---------------------------------------------------------------------------------- */

/* The status page of a rank on this machine. */
typedef struct cli_page {
    gs_status_page *page;
    pid_t process; /* as /proc numbers it, which in a container differs from the rank's own id */
    ino_t file;
    int rank, size;
    uint64_t group; /* as it was when the page was found */
} cli_page;

typedef struct cli_group {
    cli_page *pages;
    size_t num_pages;
    int size;
    gs_rank_summary *ranks;
    const cli_page *asked; /* the rank that passes the request on to rank 0, or NULL */
    uint64_t request;
    bool is_answered;
    char name[GS_GROUP_NAME_SIZE]; /* empty unless it is a part */
    gs_failure failure;
    gs_strbuf awaited; /* what its lowest rank here waits for while it joins or recovers */
    bool has_changed;  /* a page was closed or has joined while it was read */
    bool has_job;      /* it has been made part of one */
} cli_group;

/* This user's groups that have a rank on this machine. */
typedef struct cli_groups {
    cli_group *of;
    size_t count;
    size_t other_versions; /* pages that this version cannot read */
    int cause;             /* the errno of a process that could not be searched, or 0 */
} cli_groups;

/* Takes at most about 2 s, whatever has become of the ranks. */
cli_groups cli_groups_read(void);
void cli_groups_free(cli_groups *groups);

/* ---- Jobs ------------------------------------------------------------------------------------ */

/* A job's ranks are those of its main group. What they do in their other groups is merged in. */
typedef struct cli_job {
    cli_group **groups; /* those in use, with the main one first */
    size_t num_groups;
    pid_t newcomer; /* a process that waits to be let in, or 0 */
    char command[64];
    int size, full_size; /* the second counts ranks that were lost and not replaced */
    gs_rank_summary *ranks;
    const char **call_groups; /* the name of the group of each rank's last call */
    double steps_per_s;       /* NaN if no reducer has stepped */
    uint64_t recoveries;
    int most_awaited;  /* or -1 */
    gs_strbuf problem; /* a sentence, or empty */
} cli_job;

/* Makes a job of groups that have none yet. Returns false if there are none left. */
bool cli_job_next(cli_groups *groups, cli_job *job);
void cli_job_free(cli_job *job);
/* The job's index for a rank of one of its groups, or -1. */
int cli_job_find(const cli_job *job, const cli_group *group, int rank);

/* ---- Diagnosis ------------------------------------------------------------------------------- */

/* Sets `problem` and `most_awaited`. */
void cli_job_diagnose(cli_job *job);

typedef struct cli_text {
    char text[32];
} cli_text;

/* Gives text such as "0.4 s", "37 s" or "12 min". */
cli_text cli_duration(double seconds);

#endif
