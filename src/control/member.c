/* A rank's end of its link to the hub. It notices the loss of rank 0. */
#include "control/internal.h"
#include "net/net.h"

/* ---- Reports --------------------------------------------------------------------------------- */

/* A report carries this many of the latest calls, so that the hub rarely has to fetch more. */
enum {
    CALLS_IN_REPORT = 16
};

bool gs_heartbeat_is_awaited(const gs_control *control) {
    return control->failure.status == GRADSYNC_OK && control->member.uplink.is_open &&
           control->report.sent.position.calls < control->member.hub_status.wanted;
}

static bool is_asked_for_calls(const gs_control *control) {
    return control->member.hub_status.fetch_from != 0 &&
           control->member.hub_status.fetch_from != control->report.fetched_from;
}

/* Whether gs_heartbeat_send() has work that should not wait for the next tick. */
static bool heartbeat_is_urgent(const gs_control *control) {
    return gs_heartbeat_is_awaited(control) || is_asked_for_calls(control) ||
           control->member.hub_status.status_poll != control->report.sent.status_poll ||
           control->member.uplink.awaits_room;
}

static bool differs(const gs_rank_status *now, const gs_rank_status *reported) {
    return gs_is_beyond(&now->position, &reported->position) ||
           gs_rank_status_needs_reply(now, reported);
}

static bool compose_report(gs_control *control, gs_message *message) {
    const gs_status_page *page = gs_control_status_page(control);
    gs_rank_status now = {.position = gs_own_position(&control->calls, &control->setup),
                          .wanted = control->report.wanted,
                          .status_poll = control->member.hub_status.status_poll,
                          .queries = control->report.queries,
                          .requests = page->requests,
                          .flags = control->report.flags};
    bool fetching = is_asked_for_calls(control);
    if (!fetching && !differs(&now, &control->report.sent) &&
        gs_running_time() < control->report.sent_at + gs_heartbeat_s(control->silence_s))
        return false;
    uint64_t last = now.position.calls;
    uint64_t before = fetching ? control->member.hub_status.fetch_from - 1
                               : gs_max(control->report.sent.position.calls,
                                        last - gs_min(last, CALLS_IN_REPORT));
    before = gs_min(gs_max(before, control->calls.agreed), last);
    size_t count = gs_history_copy(control->calls.history, before, last, &message->report.calls);
    now.activity = gs_status_activity(page);
    message->report.status = control->report.sent = now;
    gs_message_set_header(message, GS_MESSAGE_REPORT, count);
    control->report.sent_at = gs_running_time();
    control->report.fetched_from = control->member.hub_status.fetch_from;
    return true;
}

static bool compose_arrival(gs_setup *setup, gs_message *message) {
    if (!setup->is_active || setup->is_announced)
        return false;
    size_t size = setup->kind == GS_SETUP_GATHER ? setup->size : 0;
    message->arrival.serial = setup->serial;
    message->arrival.kind = setup->kind;
    message->arrival.size = setup->size;
    if (size > 0)
        memcpy(message->arrival.gathered, setup->source, size);
    gs_message_set_header(message, GS_MESSAGE_ARRIVAL, size);
    return setup->is_announced = true;
}

static bool compose_proposal(gs_proposal *proposal, gs_message *message) {
    if (proposal->failure.status == GRADSYNC_OK || proposal->is_sent)
        return false;
    gs_message_of_failure(message, GS_MESSAGE_PROPOSAL, &proposal->failure,
                          proposal->append_awaited);
    return proposal->is_sent = true;
}

void gs_heartbeat_send(gs_control *control) {
    gs_link *link = &control->member.uplink;
    if (gs_link_flush(link) && compose_proposal(&control->failure.proposal, &link->out))
        gs_link_post(link, -1);
    if (gs_link_flush(link) && compose_report(control, &link->out))
        gs_link_post(link, -1);
    if (gs_link_flush(link) && compose_arrival(&control->setup, &link->out))
        gs_link_post(link, -1);
    gs_link_flush(link);
}

/* ---- Messages from the hub ------------------------------------------------------------------- */

static void handle_welcome(gs_control *control, const gs_message *message) {
    int table = gs_link_take_descriptor(&control->member.uplink);
    gradsync_status status = GRADSYNC_OK;
    if (table >= 0 && !control->calls.last_calls.slots)
        status = gs_last_call_table_map(&control->calls.last_calls, table, control->rank_info.size);
    gs_descriptor_close(&table);
    if (status != GRADSYNC_OK) {
        gs_failure failure =
            gs_failure_of(status, "rank %d: %s", gs_own_job_rank(control), gradsync_last_error());
        gs_failure_propose(control, &failure, false);
        return;
    }
    if (control->rank_info.local_rank < 0)
        control->rank_info.local_rank = message->welcome.local_rank;
    control->rank_info.machines = message->welcome.machines;
    control->member.is_welcome = true;
    gs_control_status_page(control)->group = message->welcome.group;
}

static void handle_hub_status(gs_control *control, const gs_hub_status *hub_status) {
    control->member.hub_status = *hub_status;
    control->calls.agreed =
        gs_max(control->calls.agreed, gs_min(hub_status->agreed, control->calls.history->count));
    if (hub_status->exited_rank >= 0 && control->member.exit_heard_at == 0)
        control->member.exit_heard_at = gs_running_time();
}

static bool handle_chunk(gs_control *control, const gs_message *message) {
    gs_setup *setup = &control->setup;
    if (!setup->is_active)
        return true;
    if (setup->kind == GS_SETUP_DESCRIPTOR) {
        gs_descriptor_close(&setup->descriptor);
        setup->descriptor = gs_link_take_descriptor(&control->member.uplink);
        return true;
    }
    if (setup->kind != GS_SETUP_BROADCAST || message->size == 0 ||
        message->size > setup->size - setup->moved)
        return false;
    memcpy((char *)setup->target + setup->moved, message->chunk, message->size);
    setup->moved += message->size;
    return true;
}

static void warn(gs_control *control, const char *awaited) {
    gs_failure waiting = gs_failure_of(GRADSYNC_OK, "still waiting for %s", awaited);
    gs_strbuf line = gs_family_label(control, &waiting);
    if (control->report.query_sent_at > 0 && control->failure.status == GRADSYNC_OK &&
        !gs_log_is_pending(control->member.warning)) {
        gs_log_end(control->member.warning);
        control->member.warning = gs_log_start(GS_LOG_WARN, gs_own_job_rank(control), line.text);
    }
    control->report.query_sent_at = 0;
}

static bool handle(gs_control *control, const gs_message *message) {
    gs_failure failure;
    control->member.heard_at = gs_running_time();
    switch (message->kind) {
    case GS_MESSAGE_WELCOME:
        handle_welcome(control, message);
        return true;
    case GS_MESSAGE_HUB_STATUS:
        handle_hub_status(control, &message->hub_status);
        return true;
    case GS_MESSAGE_CHUNK:
        return handle_chunk(control, message);
    case GS_MESSAGE_FINAL_CALLS:
        for (size_t i = 0; i < gs_message_items(message); i++)
            gs_history_put(control->calls.reference, message->calls.first + i,
                           &message->calls.items[i], 0);
        return true;
    case GS_MESSAGE_AWAITED:
        warn(control, message->awaited);
        return true;
    case GS_MESSAGE_FAILURE:
        failure =
            gs_failure_of((gradsync_status)message->failure.status, "%s", message->failure.text);
        gs_failure_adopt(control, &failure);
        return true;
    case GS_MESSAGE_SUMMARIES:
        return gs_status_publish_ranks(control, &message->summaries, gs_message_items(message));
    default:
        return false;
    }
}

void gs_member_receive(gs_control *control, bool process_ended) {
    if (!control->member.uplink.is_open)
        return;
    gs_message message;
    gs_link_result result;
    while ((result = gs_link_read(&control->member.uplink, &message)) == GS_LINK_MESSAGE &&
           handle(control, &message)) {
    }
    if (result == GS_LINK_EMPTY && !process_ended)
        return;
    gs_link_close(&control->member.uplink);
    if (gs_member_hub_has_left(&control->member) || (control->report.flags & GS_REPORT_CLOSING))
        return;
    gs_call last = gs_last_call_of_hub(control);
    bool garbled = result == GS_LINK_MESSAGE || result == GS_LINK_GARBLED;
    gs_failure failure = gs_failure_rank_lost(&control->rank_info, &control->member.hub_identity,
                                              control->member.uplink.is_local, garbled, &last);
    gs_failure_adopt(control, &failure);
}

/* Once rank 0 has left, each rank compares its own calls with rank 0's final calls. Rank 0 may
 * finish long before a slower rank, whose mismatch or extra call would otherwise go unnoticed. */
static void compare_with_final_calls(gs_control *control) {
    gs_position own = gs_own_position(&control->calls, &control->setup),
                end = control->member.hub_status.hub;
    uint64_t known = gs_max(control->calls.reference->count, control->member.hub_status.agreed);
    for (uint64_t index = control->calls.agreed + 1; index <= gs_min(own.calls, known); index++) {
        const gs_call *made = &gs_history_at(control->calls.history, index)->call;
        const gs_call *expected = &gs_history_at(control->calls.reference, index)->call;
        if (!gs_same_call(made, expected)) {
            gs_failure failure = gs_failure_mismatch(&control->rank_info, 0, expected,
                                                     control->rank_info.rank, made);
            gs_failure_adopt(control, &failure);
            return;
        }
        control->calls.agreed = index;
    }
    if (own.calls > known || own.setups > control->member.hub_status.released ||
        gs_is_beyond(&own, &end)) {
        gs_failure failure =
            gs_failure_rank_left(&control->rank_info, 0, &end, control->rank_info.rank, &own);
        gs_failure_adopt(control, &failure);
    }
}

gs_rank_summary gs_summary_of_hub(const gs_control *control) {
    const gs_member *member = &control->member;
    gs_rank_summary hub = {.identity = member->hub_identity,
                           .position = member->hub_status.hub,
                           .activity = {.gpu = -1, .seat = -1},
                           .job_rank = gs_job_rank(&control->rank_info, 0),
                           .contact = member->uplink.is_open ? GS_CONTACT_SILENT : GS_CONTACT_LOST,
                           .is_exact = member->uplink.is_local};
    hub.position.last = gs_last_call_of_hub(control);
    if (gs_member_hub_has_left(member))
        hub.contact = GS_CONTACT_LEFT;
    return hub;
}

static void check_hubs_heartbeat(gs_control *control) {
    const gs_member *member = &control->member;
    if (control->hub || !member->uplink.is_open || control->failure.status != GRADSYNC_OK ||
        !gs_has_fallen_silent(member->heard_at, control->silence_s))
        return;
    gs_call last = gs_last_call_of_hub(control);
    gs_failure failure = gs_failure_rank_silent(&control->rank_info, &member->hub_identity,
                                                member->uplink.is_local, control->silence_s, &last);
    control->failure.hub_is_silent = true;
    gs_failure_propose(control, &failure, false);
    gs_failure_adopt(control, &failure);
}

void gs_member_serve(gs_control *control, bool is_tick) {
    /* Only the control thread has just read what has arrived. */
    if (is_tick && gs_on_library_thread())
        check_hubs_heartbeat(control);
    if (gs_member_hub_has_left(&control->member) && !control->member.uplink.is_open &&
        control->failure.status == GRADSYNC_OK)
        compare_with_final_calls(control);
    if (control->report.query_sent_at > 0 &&
        gs_running_time() > control->report.query_sent_at + GS_HUB_REPLY_S)
        warn(control, gs_describe_silent_hub(control).text);
    if (is_tick || heartbeat_is_urgent(control))
        gs_heartbeat_send(control);
}
