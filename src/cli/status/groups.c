/* Finding the status pages of this user's processes, and learning of their groups' other ranks. */
#include "base/system.h"
#include "base/text.h"
#include "cli/status/status.h"
#include "control/protocol.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* A control thread that has missed its ticks for this long counts as stopped. */
static const double stale_s = 1;
static const double retrying_s = 0.7;

/* ---- Finding the pages ----------------------------------------------------------------------- */

static bool is_in_group(const cli_group *group, const cli_page *found) {
    const cli_page *first = group->pages;
    /* Each generation of a job has a key of its own. */
    bool key_suffices = found->page->place.job != 0 && found->size > 1;
    return first->page->key_name == found->page->key_name && group->size == found->size &&
           (key_suffices || first->group == found->group);
}

/* A child has its parent's descriptors between a vfork() and its exec. */
static bool is_known(const cli_group *group, const cli_page *found) {
    for (size_t i = 0; i < group->num_pages; i++)
        if (group->pages[i].file == found->file)
            return true;
    return false;
}

static bool add_page(cli_groups *groups, const cli_page *found) {
    size_t index = 0;
    while (index < groups->count && !is_in_group(&groups->of[index], found))
        index++;
    if (index == groups->count) {
        groups->of = cli_grow(groups->of, groups->count, sizeof *groups->of);
        groups->of[groups->count++] = (cli_group){.size = found->size};
    }
    cli_group *group = &groups->of[index];
    if (is_known(group, found))
        return false;
    group->pages = cli_grow(group->pages, group->num_pages, sizeof *group->pages);
    group->pages[group->num_pages++] = *found;
    return true;
}

static void note_unread(cli_groups *groups) {
    if (errno != ENOENT && errno != ESRCH)
        groups->cause = errno;
}

/* Returns false for a page that is just being opened or closed. */
static bool read_page(cli_groups *groups, pid_t process, int descriptor) {
    struct stat file;
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(descriptor, &file) ||
        file.st_uid != geteuid())
        return false;
    size_t bytes = (size_t)file.st_size;
    gs_status_page *page = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (page == MAP_FAILED)
        return false;
    uint64_t format = page->format;
    groups->other_versions += format != 0 && format != GS_STATUS_PAGE_FORMAT;
    cli_page found = {page,       process, file.st_ino, page->identity.rank, page->identity.size,
                      page->group};
    if (format != GS_STATUS_PAGE_FORMAT || found.rank < 0 || found.rank >= found.size ||
        bytes != gs_status_page_size(found.size) || !add_page(groups, &found))
        munmap(page, bytes);
    return format != 0;
}

/* Returns false if a descriptor was closed meanwhile, since a page may then have been missed. */
static bool search_descriptors(cli_groups *groups, pid_t process, DIR *descriptors) {
    static const char wanted[] = "/memfd:" GS_STATUS_PAGE_NAME " (deleted)";
    char target[sizeof wanted];
    bool is_steady = true;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        ssize_t length = readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target);
        if (length < 0 && errno == EACCES) {
            note_unread(groups);
            return true;
        }
        is_steady &= length >= 0 || errno != ENOENT;
        if (length != sizeof wanted - 1 || memcmp(target, wanted, (size_t)length) != 0)
            continue;
        /* The number may stand for another file by now, so opening it must not block. */
        int file = openat(dirfd(descriptors), entry->d_name, O_RDWR | O_NONBLOCK | O_NOCTTY);
        if (file < 0)
            note_unread(groups);
        is_steady &= file >= 0 && read_page(groups, process, file);
        if (file >= 0)
            close(file);
    }
    return is_steady;
}

static void search_process(cli_groups *groups, pid_t process) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)process);
    DIR *descriptors = opendir(path);
    if (!descriptors) {
        note_unread(groups);
        return;
    }
    if (!search_descriptors(groups, process, descriptors)) {
        rewinddir(descriptors);
        search_descriptors(groups, process, descriptors);
    }
    closedir(descriptors);
}

static void find_pages(cli_groups *groups) {
    DIR *processes = opendir("/proc");
    if (!processes)
        exit(cli_fail(CLI_FAILED, "cannot read /proc, through which jobs are found"));
    for (const struct dirent *entry; (entry = readdir(processes));) {
        struct stat owner;
        int process;
        if (gs_parse_integer(entry->d_name, 1, INT32_MAX, &process) &&
            fstatat(dirfd(processes), entry->d_name, &owner, 0) == 0 && owner.st_uid == geteuid())
            search_process(groups, process);
    }
    closedir(processes);
}

/* ---- Reading them ---------------------------------------------------------------------------- */

/* The page of a rank that has closed it or died since it was found gives UNKNOWN. */
static gs_contact contact_with(const cli_page *local) {
    pid_t parent;
    char state = gs_process_state(local->process, &parent);
    double alive_at = local->page->alive_at;
    if (state == 0 || state == 'Z' || local->page->format == 0)
        return GS_CONTACT_UNKNOWN;
    bool is_stale = alive_at > 0 ? gs_now() - alive_at > stale_s : state == 't';
    return state == 'T' || is_stale ? GS_CONTACT_SILENT : GS_CONTACT_ANSWERS;
}

/* A writer that is stopped leaves the version odd for ever, so the tries are counted. */
static bool copy_summaries(gs_status_page *page, gs_rank_summary *to, const gs_rank_summary *from,
                           int count) {
    for (int tries = 0; tries < 20; tries++, gs_sleep(0.001)) {
        uint64_t version = page->version;
        memcpy(to, from, (size_t)count * sizeof *to);
        if (version % 2 == 0 && atomic_fetch_add(&page->version, 0) == version)
            return true;
    }
    memset(to, 0, (size_t)count * sizeof *to);
    return false;
}

static gs_rank_summary hub_of(const cli_page *local) {
    gs_rank_summary hub;
    copy_summaries(local->page, &hub, &local->page->hub, 1);
    return hub;
}

/* A rank describes rank 0 as silent for as long as its link is open. */
static bool has_link(const cli_page *local) {
    return contact_with(local) == GS_CONTACT_ANSWERS && hub_of(local).contact == GS_CONTACT_SILENT;
}

static void ask(cli_group *group) {
    for (const cli_page *local = group->pages; local < group->pages + group->num_pages; local++)
        if (local->rank == 0 && contact_with(local) == GS_CONTACT_SILENT)
            return;
    for (size_t i = 0; i < group->num_pages && !group->asked; i++)
        if (has_link(&group->pages[i]))
            group->asked = &group->pages[i];
    if (group->asked)
        group->request = ++group->asked->page->requests;
}

static void await_answer(cli_group *group, double asked_at) {
    const cli_page *asked = group->asked;
    double deadline = asked_at + gs_tick_s(group->size) + GS_HUB_REPLY_S;
    while (asked->page->answered < group->request && gs_now() < deadline && has_link(asked))
        gs_sleep(0.005);
    group->is_answered = asked->page->answered >= group->request &&
                         copy_summaries(asked->page, group->ranks, asked->page->ranks, group->size);
}

static gs_rank_summary summarise(const cli_page *local, gs_contact contact) {
    const gs_status_page *page = local->page;
    gs_position position = {.calls = page->last_call.index,
                            .setups = page->setups,
                            .progress = page->progress,
                            .last = gs_last_call_read(&page->last_call)};
    return (gs_rank_summary){.identity = page->identity,
                             .position = position,
                             .activity = gs_status_activity(page),
                             .job_rank = page->job_rank,
                             .contact = contact,
                             .is_exact = true};
}

/* Rank 0's answer is of one moment, so a page only fills in what that lacks. */
static void add_local(cli_group *group, const cli_page *local) {
    gs_contact contact = contact_with(local);
    group->has_changed |= contact == GS_CONTACT_UNKNOWN || local->group != local->page->group;
    if (contact == GS_CONTACT_UNKNOWN)
        return;
    if (local->page->status != GRADSYNC_OK)
        group->failure = (gs_failure){local->page->status, local->page->failure};
    if (!group->awaited.text[0] && contact == GS_CONTACT_ANSWERS)
        group->awaited = local->page->awaited;
    if (!group->is_answered || group->ranks[local->rank].contact != GS_CONTACT_ANSWERS)
        group->ranks[local->rank] = summarise(local, contact);
    if (group->ranks[0].contact != GS_CONTACT_UNKNOWN)
        return;
    gs_rank_summary hub = hub_of(local);
    if (hub.contact != GS_CONTACT_SILENT || (local == group->asked && has_link(local)))
        group->ranks[0] = hub;
}

/* All of it is another process's text and numbers. */
static void tidy(gs_rank_summary *rank, int number) {
    rank->identity.host[sizeof rank->identity.host - 1] = '\0';
    gs_make_plain(rank->identity.host);
    if (rank->contact == GS_CONTACT_UNKNOWN || rank->contact >= GS_CONTACTS)
        *rank = (gs_rank_summary){.job_rank = number};
    gs_activity *activity = &rank->activity;
    if (rank->contact == GS_CONTACT_UNKNOWN || rank->contact == GS_CONTACT_ABSENT)
        *activity = (gs_activity){.gpu = -1, .seat = -1};
    if (rank->contact == GS_CONTACT_ANSWERS)
        return;
    activity->steps_per_s = activity->waited_s = activity->wait_share = 0;
    activity->is_recovering = false;
    if (rank->position.last.kind == GS_CALL_EXCHANGE)
        activity->step = gs_max(activity->step, rank->position.last.count);
}

static int by_rank(const void *a, const void *b) {
    return ((const cli_page *)a)->rank - ((const cli_page *)b)->rank;
}

static void read_group(cli_group *group, double asked_at) {
    group->ranks = cli_allocate((size_t)group->size, sizeof *group->ranks);
    if (group->asked)
        await_answer(group, asked_at);
    for (size_t page = 0; page < group->num_pages; page++)
        add_local(group, &group->pages[page]);
    for (int rank = 0; rank < group->size; rank++)
        tidy(&group->ranks[rank], rank);
    memcpy(group->name, group->pages[0].page->name, sizeof group->name - 1);
    gs_make_plain(group->name);
    group->failure.message.text[GS_MESSAGE_SIZE - 1] = '\0';
    group->awaited.text[GS_MESSAGE_SIZE - 1] = '\0';
}

/* A recovery replaces a job's pages, and so they are read again if that has happened meanwhile. */
cli_groups cli_groups_read(void) {
    for (double last_try_at = gs_now() + retrying_s;;) {
        cli_groups groups = {0};
        find_pages(&groups);
        for (size_t i = 0; i < groups.count; i++) {
            qsort(groups.of[i].pages, groups.of[i].num_pages, sizeof(cli_page), by_rank);
            ask(&groups.of[i]);
        }
        double asked_at = gs_now();
        bool has_changed = false;
        for (size_t i = 0; i < groups.count; i++) {
            read_group(&groups.of[i], asked_at);
            has_changed |= groups.of[i].has_changed;
        }
        if (!has_changed || gs_now() > last_try_at)
            return groups;
        cli_groups_free(&groups);
    }
}

void cli_groups_free(cli_groups *groups) {
    for (size_t i = 0; i < groups->count; i++) {
        cli_group *group = &groups->of[i];
        for (size_t page = 0; page < group->num_pages; page++)
            munmap(group->pages[page].page, gs_status_page_size(group->size));
        free(group->pages);
        free(group->ranks);
    }
    free(groups->of);
}
