/* The first generation. Seat 0 makes it once every seat has a process that knows of no job. */
#include "base/log.h"
#include "membership/internal.h"

enum {
    MAX_NAMED = 8
};

static void name_missing_seats(gs_election *election, const gs_view *present) {
    const gs_rendezvous *rendezvous = &election->agent->rendezvous;
    int missing = 0;
    for (int seat = 0; seat < rendezvous->size; seat++)
        if (gs_view_find_seat(present, seat) < 0 && missing++ < MAX_NAMED)
            gs_strbuf_add(&election->obstacle, "%srank %d", missing > 1 ? ", " : "", seat);
    if (missing > MAX_NAMED)
        gs_strbuf_add(&election->obstacle, " and %d more", missing - MAX_NAMED);
}

/* Two jobs that start at once with the same variables would each get some of the other's ranks. */
static gradsync_status refuse_double_claim(gs_election *election) {
    gs_agent *agent = election->agent;
    gs_round *round = &election->round;
    gs_round_clear(round);
    pthread_mutex_lock(&agent->lock);
    if (agent->displaced.incarnation &&
        agent->displaced.token != agent->applicants[agent->displaced.seat].process.token) {
        gs_round_add(round, &agent->displaced);
        gs_round_add(round, &agent->applicants[agent->displaced.seat].process);
    }
    agent->displaced.incarnation = 0;
    pthread_mutex_unlock(&agent->lock);
    if (round->count == 0)
        return GRADSYNC_OK;
    gs_round_ask(round, GS_PAXOS_POLL, 0, NULL);
    const gs_question *asked = round->questions;
    if (gs_question_presence(&asked[0], election->view) != GS_READY ||
        gs_question_presence(&asked[1], election->view) != GS_READY)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_MISMATCH,
                    "two processes claim rank %d: process %d and process %d. If they belong to "
                    "different jobs, give each its own MASTER_PORT or GRADSYNC_TOKEN",
                    asked->to.seat, asked[0].to.pid, asked[1].to.pid);
}

static void warn_of_vital_machine(const gs_view *first) {
    for (int rank = 0; rank < first->size && first->first_machines > 1; rank++) {
        int neighbours = 0;
        for (int other = 0; other < first->size; other++)
            neighbours += first->members[other].machine == first->members[rank].machine;
        if (2 * neighbours < first->size)
            continue;
        gs_log(
            GS_LOG_WARN, 0,
            "the job will not go on if rank %d's machine loses power or its network, since it has "
            "%d of the %d ranks. Set " GS_WITNESS_VARIABLE
            " to a directory that all machines share",
            rank, neighbours, first->size);
        return;
    }
}

static gradsync_status try_to_found(gs_election *election) {
    gs_agent *agent = election->agent;
    gs_view *first = election->proposal;
    GS_TRY(refuse_double_claim(election));
    *first = (gs_view){.size = 1, .seats = agent->rendezvous.size};
    first->members[0] = election->self;
    pthread_mutex_lock(&agent->lock);
    for (int seat = 1; seat < agent->rendezvous.size; seat++)
        if (agent->applicants[seat].process.incarnation)
            first->members[first->size++] = agent->applicants[seat].process;
    pthread_mutex_unlock(&agent->lock);
    if (first->size == agent->rendezvous.size) {
        first->size = 1;
        gs_election_add_applicants(election);
    }
    if (first->size < agent->rendezvous.size) {
        name_missing_seats(election, first);
        gs_strbuf_add(&election->obstacle, " to start, or for a running job to answer");
        election->pause_s = fmin(election->pause_s, 0.02);
        return GRADSYNC_OK;
    }
    /* The witness may know of a running job that nobody here has found. */
    if (agent->witness[0] && !election->search.record) {
        gs_strbuf_add(&election->obstacle, "the witness \"%s\", which does not answer",
                      agent->witness);
        return GRADSYNC_OK;
    }
    if (gs_election_is_outdated(election))
        return GRADSYNC_OK;
    GS_TRY(gs_election_complete_proposal(election));
    first->job = first->nonce;
    for (int rank = 0; rank < first->size; rank++) {
        first->first_machines += gs_view_find_machine(first, first->members[rank].machine) == rank;
        first->is_restart |= first->members[rank].origin.is_restart;
    }
    if (agent->witness[0])
        GS_TRY(gs_witness_open_job(election));
    else
        warn_of_vital_machine(first);
    if (!gs_election_is_outdated(election))
        gs_election_announce(election);
    return GRADSYNC_OK;
}

static gradsync_status arrive(gs_election *election) {
    gs_agent *agent = election->agent;
    bool is_running = true;
    if (election->rank < 0)
        GS_TRY(gs_introduce(election, &is_running));
    else if (agent->witness[0])
        GS_TRY(gs_witness_check_shared(election));
    pthread_mutex_lock(&agent->lock);
    agent->has_found_job = is_running;
    agent->found_at = gs_running_time();
    pthread_mutex_unlock(&agent->lock);
    return GRADSYNC_OK;
}

static gradsync_status try_to_start(gs_election *election) {
    const gs_rendezvous *rendezvous = &election->agent->rendezvous;
    if (election->view->size)
        return arrive(election);
    GS_TRY(gs_search_once(&election->search, &election->round));
    election->obstacle.text[0] = '\0';
    if (election->self.seat == 0 && election->self.slot == 0)
        GS_TRY(try_to_found(election));
    else if (election->search.has_reached_seat0)
        gs_strbuf_add(&election->obstacle, "the other ranks to start; rank 0 names them");
    else
        gs_strbuf_add(&election->obstacle, "rank 0 or a running job, neither of which answers");
    if (election->agent->uses_network && !rendezvous->from_id)
        gs_strbuf_add(&election->obstacle, " at \"%s\", port %d", rendezvous->host,
                      rendezvous->port);
    gs_strbuf_add(&election->obstacle, ". Every rank needs min_workers, and the same %s",
                  rendezvous->from_id ? "id" : "MASTER_PORT and GRADSYNC_TOKEN");
    if (rendezvous->advice_for_absent)
        gs_strbuf_add(&election->obstacle, "%s", rendezvous->advice_for_absent);
    return GRADSYNC_OK;
}

gradsync_status gs_agent_find_job(gs_agent *agent, gs_wait wait, gs_place *place) {
    return gs_election_hold(agent, wait, try_to_start, true, place);
}
