/* Waits, and tasks that can be abandoned. */
#include "base/system.h"

#include <criterion/criterion.h>
#include <semaphore.h>
#include <stdlib.h>

static bool says_yes_once(void *questions) {
    return (*(int *)questions)++ == 0;
}

Test(wait, an_interrupt_is_final_and_reaches_a_wait_within) {
    int questions = 0;
    gs_interrupt interrupt = {.interrupted = says_yes_once, .context = &questions};
    gs_wait wait = gs_wait_start(INFINITY, &interrupt), within = gs_wait_at_most(&wait, 60);
    cr_expect(gs_wait_is_over(&within));
    cr_expect_eq(gs_wait_check(&wait, 3, "a test"), GRADSYNC_ERR_ABORTED);
    cr_expect_str_eq(gradsync_last_error(),
                     "rank 3 aborted the group: it was interrupted while it waited");
    cr_expect_eq(questions, 1);
}

Test(wait, grows_long_once_and_then_times_out) {
    gs_wait wait = gs_wait_start(100, NULL);
    cr_expect(!gs_wait_has_grown_long(&wait));
    wait.started -= 50;
    cr_expect(gs_wait_has_grown_long(&wait));
    cr_expect(!gs_wait_has_grown_long(&wait));
    cr_expect_leq(gs_wait_at_most(&wait, 80).timeout_s, 50);
    cr_expect_eq(gs_wait_check(&wait, 3, "a test"), GRADSYNC_OK);
    wait.started -= 50;
    cr_expect_eq(gs_wait_check(&wait, 3, "a test"), GRADSYNC_ERR_TIMEOUT);
    cr_expect_str_eq(gradsync_last_error(), "rank 3 timed out after 100 s waiting for a test");
}

typedef struct blocked_call {
    gs_task task;
    sem_t *may_end, *has_ended;
} blocked_call;

static void block(gs_task *task) {
    const blocked_call *self = (blocked_call *)task;
    sem_wait(self->may_end);
    sem_post(self->has_ended);
}

/* AddressSanitizer shows that each task is freed once, and not while it runs. */
Test(task, can_be_awaited_or_abandoned) {
    static sem_t may_end, has_ended;
    sem_init(&may_end, 0, 0);
    sem_init(&has_ended, 0, 0);
    for (int abandons = 1; abandons >= 0; abandons--) {
        blocked_call *call = malloc(sizeof *call);
        cr_assert(call);
        *call = (blocked_call){.may_end = &may_end, .has_ended = &has_ended};
        cr_assert_eq(gs_task_start(&call->task, "blocked", block), GRADSYNC_OK);
        cr_expect(!gs_task_await(&call->task, gs_running_time() + 0.01));
        if (abandons)
            gs_task_release(&call->task);
        sem_post(&may_end);
        sem_wait(&has_ended);
        if (abandons)
            continue;
        cr_expect(gs_task_await(&call->task, INFINITY));
        gs_task_release(&call->task);
    }
}
