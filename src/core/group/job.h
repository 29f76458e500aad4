/* The part of a group with min_workers that outlasts its generations. */
#ifndef GRADSYNC_CORE_GROUP_JOB_H
#define GRADSYNC_CORE_GROUP_JOB_H

#include "core/group/group.h"
#include "membership/membership.h"

typedef enum gs_abort_stage {
    GS_NOT_ABORTED,
    GS_ABORT_BEGUN,
    GS_ABORT_RECORDED
} gs_abort_stage;

typedef struct gs_job {
    gradsync_group *group;
    gs_agent *agent;
    gs_settings settings;
    int seats;
    gs_place place;        /* in the present generation */
    bool has_whole_state;  /* false for a newcomer, and while tensors are being overwritten */
    uint64_t lost, joined; /* the place's totals when a recovery last succeeded */
    /* An abort that meets a generation which has failed already must end the recovery instead. */
    _Atomic gs_abort_stage abort_stage;
    char abort_reason[512];
} gs_job;

/* Collective. Starts the job, or, if it is running, gives a newcomer a control channel for itself
 * alone. The caller sets `group`, or leaves the job if this fails. */
gradsync_status gs_job_join(const gs_settings *settings, const gs_rendezvous *rendezvous,
                            double timeout_s, gs_job **joined, gs_control **control);
/* Takes NULL. */
void gs_job_leave(gs_job *job);

/* Waits until the next generation is decided. */
gradsync_status gs_job_regroup(gradsync_group *group, gs_place *place);
/* Collective. Opens that generation, and puts it in the group. The caller closes the old one. */
gradsync_status gs_job_enter(gradsync_group *group, const gs_place *place, gs_generation **old);

/* Safe in a signal handler. */
void gs_job_record_abort(gs_job *job, const char *reason);
/* ABORTED once that has been called. */
gradsync_status gs_job_check_abort(const gs_job *job);
/* Ends a recovery's waits at the program's interrupt, or at such an abort. */
gs_interrupt gs_job_interrupt(gs_job *job);

#endif
