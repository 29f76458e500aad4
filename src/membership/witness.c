/* The witness: a directory that all machines share. It holds, under names that start "gradsync-":
 * - a record of where the members of the latest job with this address and secret are; and
 * - a directory for each job, with a file for each tie, which names the machine that has won it.
 * Only a job's founder makes that directory, so a machine that sees other storage wins no tie. */
#include "base/text.h"
#include "membership/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    NAME_SIZE = 80,
    PATH_SIZE = PATH_MAX + NAME_SIZE
};

static const double reading_interval_s = 1;

gradsync_status gs_witness_choose(gs_agent *agent) {
    char given[PATH_MAX], here[PATH_MAX] = "";
    if (!agent->uses_network || !gs_read_variable(GS_WITNESS_VARIABLE, given, sizeof given))
        return GRADSYNC_OK;
    if (given[0] != '/' && !getcwd(here, sizeof here))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        GS_WITNESS_VARIABLE " is relative, and there is no working directory: %s",
                        strerror(errno));
    if (snprintf(agent->witness, sizeof agent->witness, "%s%s%s", here, here[0] ? "/" : "",
                 given) >= PATH_MAX - NAME_SIZE)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "the path in " GS_WITNESS_VARIABLE " is too long");
    agent->flags |= GS_HAS_WITNESS;
    return GRADSYNC_OK;
}

/* ---- Errands --------------------------------------------------------------------------------- */

/* The content of either kind of file. A record's view follows it. */
typedef struct entry {
    gs_digest proof; /* of all that follows */
    uint64_t job, generation, machine;
    gs_addresses addresses; /* of that machine, which a view made there lacks */
} entry;

struct gs_errand {
    gs_task task;
    gs_digest key;
    char witness[PATH_MAX], record_path[PATH_SIZE], job_path[PATH_SIZE];
    int error;    /* an errno value; EBADMSG for a file that is not whole or not signed */
    size_t bytes; /* of the entry and its view */
    entry content;
};

_Static_assert(offsetof(gs_errand, content) + sizeof(entry) == sizeof(gs_errand) &&
                   sizeof(entry) % _Alignof(gs_view) == 0,
               "a view can follow the entry");

static const gs_view *view_of(const gs_errand *errand) {
    return (const gs_view *)(errand + 1);
}

static gs_digest proof_of(const gs_errand *errand) {
    return gs_hmac(&errand->key, (const char *)errand + offsetof(gs_errand, content.job),
                   errand->bytes - sizeof errand->content.proof);
}

/* The errand is about the view's job and generation, and its files hold a view if `has_view`. */
static gradsync_status start_errand(const gs_agent *agent, const gs_view *view, bool has_view,
                                    void (*run)(gs_task *), gs_errand **started) {
    size_t view_bytes = has_view ? gs_view_bytes(agent->rendezvous.size) : 0;
    gs_errand *errand = calloc(1, sizeof *errand + view_bytes);
    if (!errand)
        return gs_out_of_memory("asking the witness");
    errand->key = agent->key;
    errand->bytes = sizeof errand->content + view_bytes;
    errand->content.job = view->job;
    errand->content.generation = view->generation;
    errand->content.machine = agent->machine;
    if (has_view && view->size)
        gs_view_copy((gs_view *)(errand + 1), view);
    /* Jobs at different addresses may well have the same port and secret. */
    const char *host = agent->rendezvous.host;
    uint64_t name = gs_digest_prefix(gs_hmac(&agent->key, host, strlen(host) + 1));
    memcpy(errand->witness, agent->witness, sizeof errand->witness);
    snprintf(errand->record_path, PATH_SIZE, "%s/gradsync-members-%016" PRIx64, agent->witness,
             name);
    snprintf(errand->job_path, PATH_SIZE, "%s/gradsync-job-%016" PRIx64, agent->witness, view->job);
    GS_TRY(gs_task_start(&errand->task, "gradsync-store", run));
    *started = errand;
    return GRADSYNC_OK;
}

void gs_errand_release(gs_errand *errand) {
    gs_task_release(errand ? &errand->task : NULL);
}

/* These two return an errno value. This one gives EEXIST if the file is there. */
static int create_file(gs_errand *errand, const char *path) {
    errand->content.proof = proof_of(errand);
    int file = gs_descriptor_own(open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (file < 0)
        return errno;
    bool is_whole =
        gs_write_all(file, (char *)errand + offsetof(gs_errand, content), errand->bytes);
    int error = is_whole && fsync(file) == 0 ? 0 : errno;
    gs_descriptor_close(&file);
    /* Somebody may have acted on a whole file, even if it has not reached the disk. */
    if (!is_whole)
        unlink(path);
    return error;
}

static int read_file(gs_errand *errand, const char *path) {
    int file = gs_descriptor_own(open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC));
    if (file < 0)
        return errno;
    char *content = (char *)errand + offsetof(gs_errand, content);
    size_t bytes = 0;
    ssize_t part = 0;
    while (bytes < errand->bytes && (part = read(file, content + bytes, errand->bytes - bytes)) > 0)
        bytes += (size_t)part;
    gs_descriptor_close(&file);
    if (part < 0)
        return errno;
    gs_digest proof = proof_of(errand);
    return bytes == errand->bytes && gs_digest_equal(&proof, &errand->content.proof) ? 0 : EBADMSG;
}

static gs_strbuf name_silent_witness(const gs_agent *agent) {
    gs_strbuf text = {0};
    gs_strbuf_add(&text, "the witness \"%s\", which does not answer", agent->witness);
    return text;
}

static gradsync_status run_errand(gs_election *election, const gs_view *view,
                                  void (*run)(gs_task *), int *error) {
    gs_errand *errand;
    GS_TRY(start_errand(election->agent, view, true, run, &errand));
    gradsync_status status = GRADSYNC_OK;
    while (status == GRADSYNC_OK &&
           !gs_task_await(&errand->task, gs_running_time() + GS_CLOCK_READING_S))
        status = gs_wait_check(&election->wait, election->self.seat,
                               name_silent_witness(election->agent).text);
    *error = status == GRADSYNC_OK ? errand->error : 0;
    gs_errand_release(errand);
    return status;
}

/* ---- Where the members are ------------------------------------------------------------------- */

static void write_record(gs_task *task) {
    gs_errand *errand = (gs_errand *)task;
    char draft[PATH_SIZE + NAME_SIZE];
    snprintf(draft, sizeof draft, "%s/members-%" PRIu64, errand->job_path,
             errand->content.generation);
    errand->content.addresses = gs_addresses_of_machine();
    errand->error = create_file(errand, draft);
    if (!errand->error && rename(draft, errand->record_path) != 0)
        errand->error = errno;
}

void gs_witness_record(const gs_agent *agent, const gs_view *view) {
    gs_errand *errand;
    if (agent->witness[0] && start_errand(agent, view, true, write_record, &errand) == GRADSYNC_OK)
        gs_errand_release(errand);
}

static void read_record(gs_task *task) {
    gs_errand *errand = (gs_errand *)task;
    errand->error = read_file(errand, errand->record_path);
}

/* The members are only asked, so a record that is stale costs no more than a question. */
static void add_recorded_members(const gs_errand *record, gs_round *round) {
    const gs_view *view = view_of(record);
    const gs_addresses *writers = &record->content.addresses;
    if (record->error || !gs_view_is_valid(view, record->bytes - sizeof record->content,
                                           round->agent->rendezvous.size))
        return;
    for (int address = -1; address < writers->count; address++) {
        for (int rank = 0; rank < view->size; rank++) {
            gs_node member = view->members[rank];
            bool needs_address = member.machine != round->agent->machine &&
                                 member.address.any.sa_family == AF_UNSPEC;
            if (needs_address && address >= 0)
                member.address = writers->items[address];
            if (needs_address == (address >= 0))
                gs_round_add(round, &member);
        }
    }
}

gradsync_status gs_witness_add_members(gs_search *search, gs_round *round) {
    if (!search->reading && gs_running_time() >= search->next_reading_at)
        GS_TRY(start_errand(round->agent, &(gs_view){0}, true, read_record, &search->reading));
    if (search->reading && search->reading->task.is_done) {
        gs_errand_release(search->record);
        search->record = search->reading;
        search->reading = NULL;
        search->next_reading_at = gs_running_time() + reading_interval_s;
        add_recorded_members(search->record, round);
    }
    return GRADSYNC_OK;
}

/* ---- Starting a job -------------------------------------------------------------------------- */

static void make_job_directory(gs_task *task) {
    gs_errand *errand = (gs_errand *)task;
    if ((mkdir(errand->witness, 0777) != 0 && errno != EEXIST) ||
        mkdir(errand->job_path, 0700) != 0)
        errand->error = errno;
    else
        write_record(task);
}

gradsync_status gs_witness_open_job(gs_election *election) {
    int error;
    GS_TRY(run_errand(election, election->proposal, make_job_directory, &error));
    return error
               ? gs_error(GRADSYNC_ERR_ARGUMENT,
                          "rank 0 cannot write to \"%s\", which " GS_WITNESS_VARIABLE " names: %s",
                          election->agent->witness, strerror(error))
               : GRADSYNC_OK;
}

static void find_job_directory(gs_task *task) {
    gs_errand *errand = (gs_errand *)task;
    errand->error = access(errand->job_path, W_OK | X_OK) == 0 ? 0 : errno;
}

/* A network file system may take a moment to show what another machine has made. */
gradsync_status gs_witness_check_shared(gs_election *election) {
    gs_wait patience =
        gs_wait_start(gs_silence_s(election->wait.timeout_s), election->wait.interrupt);
    for (int error;; gs_sleep(GS_CLOCK_READING_S)) {
        GS_TRY(run_errand(election, election->view, find_job_directory, &error));
        if (!error)
            return GRADSYNC_OK;
        if (gs_wait_is_over(&patience))
            return gs_error(
                GRADSYNC_ERR_ARGUMENT,
                "rank %d cannot use what rank 0 has written to \"%s\": %s. " GS_WITNESS_VARIABLE
                " must name a directory that all machines share",
                election->self.seat, election->agent->witness, strerror(error));
    }
}

/* ---- Breaking a tie -------------------------------------------------------------------------- */

static const double head_start_s = 12;

/* The first to ask wins, for good. Every side that goes on then has a voter on that machine. */
static void claim_tie(gs_task *task) {
    gs_errand *errand = (gs_errand *)task;
    uint64_t job = errand->content.job, generation = errand->content.generation;
    char path[PATH_SIZE + NAME_SIZE];
    snprintf(path, sizeof path, "%s/tie-%" PRIu64, errand->job_path, generation);
    if ((errand->error = create_file(errand, path)) == EEXIST)
        errand->error = read_file(errand, path);
    if (!errand->error && (errand->content.job != job || errand->content.generation != generation))
        errand->error = EBADMSG;
}

static bool has_voter_on(const gs_election *election, uint64_t machine) {
    for (int rank = 0; rank < election->view->size; rank++)
        if (election->presence[rank] == GS_READY &&
            election->view->members[rank].machine == machine)
            return true;
    return false;
}

gradsync_status gs_witness_break_tie(gs_election *election, bool *is_won) {
    const gs_agent *agent = election->agent;
    gs_strbuf *obstacle = &election->obstacle;
    *is_won = false;
    /* If a half without the state won, the job would end although the other half could go on. */
    double limit_s = fmax(election->wait.timeout_s, GS_SHORTEST_REGROUPING_S);
    if (!agent->has_state &&
        gs_wait_elapsed_s(&election->wait) < fmin(0.75 * limit_s, head_start_s)) {
        *obstacle =
            (gs_strbuf){"the other half of the machines, which may have the training state"};
        return GRADSYNC_OK;
    }
    if (!election->tie)
        GS_TRY(start_errand(agent, election->view, false, claim_tie, &election->tie));
    if (!gs_task_await(&election->tie->task, gs_running_time() + GS_CLOCK_READING_S)) {
        *obstacle = name_silent_witness(agent);
        return GRADSYNC_OK;
    }
    int error = election->tie->error;
    if (!error && (*is_won = has_voter_on(election, election->tie->content.machine)))
        return GRADSYNC_OK;
    obstacle->text[0] = '\0';
    if (!error) {
        gs_strbuf_add(obstacle,
                      "the other half of the machines, which the witness has chosen to go on");
        return GRADSYNC_OK;
    }
    gs_strbuf_add(obstacle, "the witness \"%s\" to break a tie: %s", agent->witness,
                  error == EBADMSG ? "its file is damaged" : strerror(error));
    gs_errand_release(election->tie);
    election->tie = NULL;
    return GRADSYNC_OK;
}
