/* Ranks as threads, each with a second thread that uses the calls meant for any thread. For TSan.
 */
#include "base/system.h"
#include "bootstrap/bootstrap.h"
#include "control/control.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    RANKS = 3,
    STEPS = 70000
};

typedef enum ending {
    IN_ORDER,
    BY_ABORT,
    BY_MISMATCH,
    BY_LEAVING,
    ENDINGS
} ending;

typedef struct rank_state {
    const gradsync_id *id;
    int rank;
    ending how;
    gs_control *control;
    atomic_bool is_done;
    atomic_int notices;
    gradsync_status status;
} rank_state;

static void notice(void *argument) {
    ((rank_state *)argument)->notices++;
}

static void *watch(void *argument) {
    rank_state *state = argument;
    for (; !state->is_done; gs_sleep(0.001)) {
        gs_control_set_timeout(state->control, gs_control_timeout(state->control) + 1);
        gs_control_keep_waiting(state->control, &(gs_wait){0});
        if (state->how == BY_ABORT && gs_control_timeout(state->control) > 70)
            gs_control_fail(state->control, GRADSYNC_ERR_ABORTED, "rank %d aborted", state->rank);
    }
    return NULL;
}

static gradsync_status train(const rank_state *state) {
    int all[RANKS], word = state->rank;
    GS_TRY(gs_control_gather(state->control, &word, sizeof word, state->rank ? NULL : all));
    GS_TRY(gs_control_broadcast(state->control, all, sizeof all));
    for (uint64_t step = 1; step <= STEPS || state->how == BY_ABORT; step++) {
        bool is_odd_one = step == STEPS - 9 && state->rank == all[1];
        if (state->how == BY_LEAVING && step == STEPS - 9 && state->rank == 0)
            return GRADSYNC_ERR_PEER;
        gs_call call = {.kind = GS_CALL_EXCHANGE,
                        .count = step + (state->how == BY_MISMATCH && is_odd_one),
                        .loss_scale = 1};
        gs_control_enter(state->control, &call);
        gs_control_add_progress(state->control, 1);
        if (step % 45000 < 20)
            GS_TRY(gs_control_confirm(state->control));
    }
    return gs_control_barrier(state->control);
}

static void *run_rank(void *argument) {
    rank_state *state = argument;
    gs_rendezvous rendezvous;
    state->status = gs_rendezvous_from_id(state->id, state->rank, RANKS, &rendezvous);
    if (state->status == GRADSYNC_OK)
        state->status = gs_control_join(&rendezvous, 60, NULL, &state->control);
    if (state->status != GRADSYNC_OK)
        return NULL;
    pthread_t watcher;
    gs_control_on_failure(state->control, notice, state);
    pthread_create(&watcher, NULL, watch, state);
    state->status = train(state);
    state->is_done = true;
    pthread_join(watcher, NULL);
    if (gs_control_status(state->control) != GRADSYNC_OK)
        gs_control_await_notified(state->control);
    gs_control_destroy(state->control);
    return NULL;
}

static bool ends_as_planned(ending how) {
    static const gradsync_status expected[ENDINGS] = {GRADSYNC_OK, GRADSYNC_ERR_ABORTED,
                                                      GRADSYNC_ERR_MISMATCH, GRADSYNC_ERR_PEER};
    gradsync_id id;
    rank_state states[RANKS] = {0};
    pthread_t threads[RANKS];
    bool passed = gs_id_create(true, &id) == GRADSYNC_OK;
    for (int rank = 0; rank < RANKS; rank++) {
        states[rank] = (rank_state){.id = &id, .rank = rank, .how = how};
        pthread_create(&threads[rank], NULL, run_rank, &states[rank]);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        pthread_join(threads[rank], NULL);
        bool may_miss_notice = how == BY_LEAVING && rank == 0;
        passed &= states[rank].status == expected[how] &&
                  (may_miss_notice || states[rank].notices == (how != IN_ORDER));
    }
    return passed;
}

int main(void) {
    int failed = 0;
    for (ending how = IN_ORDER; how < ENDINGS; how++)
        failed += !ends_as_planned(how);
    printf("%d passed, %d failed\n", ENDINGS - failed, failed);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
