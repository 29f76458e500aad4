/* Joining a group: bootstrap finds the ranks, and the control channel takes their connections. */
#include "base/log.h"
#include "bootstrap/bootstrap.h"
#include "control/hub/hub.h"
#include "control/internal.h"
#include "net/net.h"

#include <stdlib.h>
#include <unistd.h>

/* ---- Rank 0: the hub as a gs_connection_owner ------------------------------------------------ */

typedef struct joining_hub {
    const gs_rendezvous *rendezvous;
    gs_wait *wait;
    gs_control *control; /* NULL until start() has succeeded */
} joining_hub;

static gradsync_status start(void *context) {
    joining_hub *state = context;
    return gs_control_create(state->rendezvous, state->wait, &state->control);
}

static gradsync_status attach(void *context, const gs_connection *connection) {
    gs_control *control = ((joining_hub *)context)->control;
    pthread_mutex_lock(&control->lock);
    gradsync_status status = gs_hub_attach(control->hub, connection);
    pthread_mutex_unlock(&control->lock);
    return status;
}

static gradsync_status keep_waiting(void *context) {
    joining_hub *state = context;
    return gs_control_keep_waiting(state->control, state->wait);
}

static bool has_failed(void *context) {
    gs_control *control = ((joining_hub *)context)->control;
    if (!control)
        return false;
    pthread_mutex_lock(&control->lock);
    bool failed = gs_hub_has_failed(control->hub);
    pthread_mutex_unlock(&control->lock);
    return failed;
}

static gs_failure fail(void *context, const gs_failure *failure) {
    const joining_hub *state = context;
    gs_control *control = state->control;
    if (!control) {
        gs_log(GS_LOG_ERROR, gs_named_rank(state->rendezvous, 0), "%s", failure->message.text);
        return *failure;
    }
    gradsync_status first = gs_failure_raise(control, failure, false);
    return (gs_failure){first, control->failure.message};
}

static void refuse(int socket, const gs_failure *failure) {
    gs_link_refuse(socket, GS_MESSAGE_FAILURE, failure);
}

static gradsync_status connect_hub(const gs_rendezvous *rendezvous, gs_wait *wait,
                                   gs_control **control) {
    joining_hub state = {rendezvous, wait, NULL};
    gs_connection_owner owner = {&state, start, attach, keep_waiting, has_failed, fail, refuse};
    gs_roster roster;
    gradsync_status status = gs_accept_ranks(rendezvous, wait, &owner, &roster);
    *control = state.control;
    GS_TRY(status);
    pthread_mutex_lock(&(*control)->lock);
    gs_hub_welcome((*control)->hub, &roster);
    pthread_mutex_unlock(&(*control)->lock);
    free(roster.ranks);
    return GRADSYNC_OK;
}

/* ---- All ranks ------------------------------------------------------------------------------- */

static gradsync_status connect_member(const gs_rendezvous *rendezvous, gs_wait *wait,
                                      gs_control **control) {
    gs_connection hub;
    gs_status_file joining;
    bool has_page = gs_status_file_open(rendezvous, &joining) == GRADSYNC_OK;
    wait->shown = has_page ? &joining.page->awaited : NULL;
    gradsync_status status = gs_connect_to_rank0(rendezvous, wait, &hub);
    wait->shown = NULL;
    gs_status_file_close(&joining);
    GS_TRY(status);
    status = has_page ? gs_control_create(rendezvous, wait, control)
                      : gs_out_of_memory("the status page");
    if (status != GRADSYNC_OK) {
        gs_failure failure =
            gs_failure_of(status, "rank %d: %s", gs_named_rank(rendezvous, rendezvous->rank),
                          gradsync_last_error());
        gs_link_refuse(hub.socket, GS_MESSAGE_PROPOSAL, &failure);
        return gs_error(status, "%s", failure.message.text);
    }
    pthread_mutex_lock(&(*control)->lock);
    (*control)->member.hub_identity = hub.identity;
    status = gs_link_open(&(*control)->member.uplink, &hub, (*control)->loop.poller.epoll,
                          GS_TAG_UPLINK);
    pthread_mutex_unlock(&(*control)->lock);
    return status;
}

static bool is_welcome(const gs_control *control) {
    return control->member.is_welcome;
}

static gradsync_status enter_group(const gs_rendezvous *rendezvous, gs_wait *wait,
                                   gs_control **control) {
    gradsync_status status = rendezvous->rank == 0 ? connect_hub(rendezvous, wait, control)
                                                   : connect_member(rendezvous, wait, control);
    if (rendezvous->rank != 0 && gs_is_failure(status))
        gs_log(GS_LOG_ERROR, gs_named_rank(rendezvous, rendezvous->rank), "%s",
               gradsync_last_error());
    GS_TRY(status);
    pthread_mutex_lock(&(*control)->lock);
    status = gs_wait_until(*control, is_welcome, wait->started);
    pthread_mutex_unlock(&(*control)->lock);
    return status;
}

/* The groups of a launcher's job all meet at one address, so a process forms them one at a time.
 * This holds its id meanwhile, which unlike a mutex does not hold up a child that is forked then.
 */
static _Atomic pid_t joining_process;

gradsync_status gs_control_join(const gs_rendezvous *rendezvous, double timeout_s,
                                gs_interrupt *interrupt, gs_control **control) {
    bool takes_turns = !rendezvous->from_id && rendezvous->size > 1;
    *control = NULL;
    GS_TRY(gs_fork_list_prepare());
    for (; takes_turns && atomic_exchange(&joining_process, getpid()) == getpid(); gs_sleep(0.005))
        if (gs_interrupt_is_requested(interrupt))
            return gs_interrupt_error(interrupt, rendezvous->rank);
    gs_wait wait = gs_wait_start(timeout_s, interrupt);
    gradsync_status status = rendezvous->size > 1 ? enter_group(rendezvous, &wait, control)
                                                  : gs_control_create(rendezvous, &wait, control);
    if (status == GRADSYNC_OK) {
        (*control)->interrupt = NULL;
        (*control)->key = rendezvous->key;
    } else {
        gs_control_destroy(*control);
        *control = NULL;
    }
    if (takes_turns)
        joining_process = 0;
    return status;
}

gs_digest gs_control_derive_key(const gs_control *control, const gs_digest *nonce) {
    return gs_hmac(&control->key, nonce, sizeof *nonce);
}
