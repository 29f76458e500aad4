/* A rank's status page: making it, and keeping it up to date. */
#include "base/text.h"
#include "control/internal.h"
#include "net/net.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Rates and shares cover about this long. */
static const double window_s = 5;
/* A wait is shown once it has lasted the first, and is over once it has been quiet for the second.
 */
static const double shortest_wait_s = 0.1, quiet_wait_s = 0.25;

enum {
    SPARE_DESCRIPTORS = 32,
    /* Until then a group is starting up, or waits for a replacement that does. */
    FIRST_STEPS = 3,
    FIRST_CALLS = 50
};

#define GET(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

/* ---- Shared memory --------------------------------------------------------------------------- */

int gs_shared_file_create(const char *name, size_t size) {
    /* Going past this limit would kill the process with SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
        errno = EFBIG;
        return -1;
    }
    int descriptor = gs_descriptor_own(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    /* If another process could shrink the file, a write to its mapping would raise SIGBUS. */
    if (descriptor >= 0 &&
        (ftruncate(descriptor, (off_t)size) || fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)))
        gs_descriptor_close(&descriptor);
    return descriptor;
}

void gs_last_call_write(gs_last_call_slot *slot, uint64_t index, const gs_call *call) {
    uint64_t words[GS_CALL_WORDS];
    memcpy(words, call, sizeof words);
    for (int i = 0; i < GS_CALL_WORDS; i++)
        SET(slot->calls[index % 2][i], words[i]);
    atomic_store_explicit(&slot->index, index, memory_order_release);
}

gs_call gs_last_call_read(const gs_last_call_slot *slot) {
    uint64_t index = slot->index, words[GS_CALL_WORDS];
    for (int i = 0; i < GS_CALL_WORDS; i++)
        words[i] = slot->calls[index % 2][i];
    gs_call call;
    memcpy(&call, words, sizeof call);
    return call;
}

static void *map_page(void *address, const gs_status_file *file) {
    int flags = file->descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    return mmap(address, file->size, PROT_READ | PROT_WRITE, address ? flags | MAP_FIXED : flags,
                file->descriptor, 0);
}

/* The last descriptors are left to the job. */
static int create_page_file(size_t size) {
    struct rlimit limit;
    int descriptor = gs_shared_file_create(GS_STATUS_PAGE_NAME, size);
    if (descriptor >= 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        (rlim_t)descriptor + SPARE_DESCRIPTORS >= limit.rlim_cur)
        gs_descriptor_close(&descriptor);
    return descriptor;
}

gradsync_status gs_status_file_open(const gs_rendezvous *rendezvous, gs_status_file *file) {
    size_t size = gs_status_page_size(rendezvous->size);
    *file = (gs_status_file){NULL, size, create_page_file(size)};
    gs_status_page *page = map_page(NULL, file);
    if (page == MAP_FAILED) {
        gs_descriptor_close(&file->descriptor);
        return gs_out_of_memory("the status page");
    }
    page->identity = gs_identity_of(rendezvous);
    page->job_rank = gs_named_rank(rendezvous, rendezvous->rank);
    page->called_at = page->created_at = gs_now();
    page->key_name = gs_local_name(&rendezvous->key, 0);
    if (rendezvous->size == 1)
        page->group = gs_status_name_group(page);
    page->gpu = -1;
    page->place = rendezvous->place;
    page->recovering_since = rendezvous->place.is_recovering ? page->created_at : 0;
    page->format = GS_STATUS_PAGE_FORMAT;
    file->page = page;
    return GRADSYNC_OK;
}

uint64_t gs_status_name_group(const gs_status_page *page) {
    uint64_t process = gs_mix(page->identity.machine, (uint64_t)page->identity.pid);
    return gs_mix(gs_mix(process, (uintptr_t)page), (uint64_t)(page->created_at * 1e9)) | 1;
}

void gs_status_file_close(gs_status_file *file) {
    if (!file->page)
        return;
    file->page->format = 0;
    gs_descriptor_close(&file->descriptor);
    munmap(file->page, file->size);
    file->page = NULL;
}

void gs_status_file_detach(gs_status_file *file) {
    file->descriptor = -1;
    (void)map_page(file->page, file);
}

/* ---- Calls, steps and waits ------------------------------------------------------------------ */

void gs_status_note_call(gs_status_page *page, const gs_call *call) {
    /* Only ranks that are threads can lose a count, and each one's own order still holds. */
    static _Atomic uint64_t calls_of_process;
    uint64_t order = gs_max(GET(calls_of_process), GET(page->call_order)) + 1;
    SET(calls_of_process, order);
    SET(page->call_order, order);
    gs_last_call_write(&page->last_call, GET(page->last_call.index) + 1, call);
    SET(page->called_at, gs_coarse_now());
}

static void set_mark(gs_step_mark *mark, uint64_t steps, double at) {
    SET(mark->steps, steps);
    SET(mark->at, at);
}

/* The rate runs from the older of two marks, which take turns to move up. */
static void count_steps(gs_status_page *page, uint64_t step, uint64_t count) {
    gs_step_mark *older = &page->rate_marks[0], *newer = &page->rate_marks[1];
    uint64_t steps = GET(page->latest_step.steps) + count;
    double now = gs_coarse_now();
    bool is_first = steps == count;
    if (is_first || now - GET(newer->at) >= window_s) {
        set_mark(older, is_first ? steps : GET(newer->steps), is_first ? now : GET(newer->at));
        set_mark(newer, steps, now);
    }
    set_mark(&page->latest_step, steps, now);
    SET(page->step, step);
}

/* Reducers that step together are at one number, and so count once. */
void gs_status_note_step(gs_status_page *page, uint64_t step) {
    if (step != GET(page->step))
        count_steps(page, step, 1);
}

void gs_status_note_replays(gs_status_page *page, uint64_t steps) {
    if (steps > 0)
        count_steps(page, GET(page->step) + steps, steps);
}

void gs_status_note_waiting(gs_status_page *page, double elapsed_s) {
    if (elapsed_s < shortest_wait_s)
        return;
    double now = gs_now();
    page->waiting_since = now - elapsed_s;
    page->waiting_seen_at = now;
}

void gs_status_add_wait(gs_status_page *page, double seconds) {
    /* Two threads that wait at once may lose one of their terms, which only avoids a double count.
     */
    SET(page->waited_s, GET(page->waited_s) + seconds);
}

/* The GPU gets the number that nvidia-smi has for it, if the variable gives that. */
void gs_status_note_device(gs_status_page *page, int device) {
    char visible[256], *rest = visible, *entry = NULL;
    int gpu = device;
    if (gs_read_variable("CUDA_VISIBLE_DEVICES", visible, sizeof visible))
        for (int i = 0; i <= device; i++)
            entry = strsep(&rest, ",");
    page->gpu = entry && gs_parse_integer(entry, 0, INT16_MAX, &gpu) ? gpu : device;
}

/* A job whose step is long overdue makes none, whatever its average. */
static double step_rate(const gs_status_page *page, double since_step_s) {
    double steps = (double)page->latest_step.steps - (double)page->rate_marks[0].steps;
    double span_s = page->latest_step.at - page->rate_marks[0].at;
    bool is_overdue = since_step_s > 1 && since_step_s * steps > 3 * span_s;
    return steps > 0 && span_s > 0 && !is_overdue ? steps / span_s : 0;
}

gs_activity gs_status_activity(const gs_status_page *page) {
    double stepped_at = page->latest_step.at, called_at = page->called_at, now = gs_now();
    double recovering_since = page->recovering_since, waiting_since = recovering_since;
    if (now - page->waiting_seen_at < quiet_wait_s)
        waiting_since = page->waiting_since;
    else if (page->group == 0)
        waiting_since = page->created_at;
    double since_step_s = now - fmax(stepped_at, page->created_at);
    return (gs_activity){.step = page->step,
                         .call_order = page->call_order,
                         .steps_per_s = (float)step_rate(page, since_step_s),
                         .since_step_s = (float)since_step_s,
                         .since_call_s = (float)(now - called_at),
                         .waited_s = waiting_since > 0 ? (float)(now - waiting_since) : 0,
                         .wait_share = (float)page->wait_share,
                         .gpu = (int16_t)page->gpu,
                         .seat = (int16_t)(page->place.job ? page->place.seat : -1),
                         .is_recovering = recovering_since > 0};
}

/* ---- The control thread's part --------------------------------------------------------------- */

gs_status_page *gs_control_status_page(const gs_control *control) {
    return control->status.file.page;
}

static void write_summaries(gs_status_page *page, gs_rank_summary *to, const gs_rank_summary *from,
                            size_t count) {
    page->version++;
    memcpy(to, from, count * sizeof *to);
    page->version++;
}

/* Older waits fade out. */
static void update_wait_share(gs_status_state *state, gs_status_page *page, double now) {
    uint64_t steps = page->latest_step.steps;
    double waited_s = page->waited_s, passed_s = now - page->alive_at;
    if (page->alive_at > 0 &&
        (steps > 0 ? steps > FIRST_STEPS : page->last_call.index > FIRST_CALLS)) {
        double kept = window_s / (window_s + passed_s);
        state->recent_wait_s = state->recent_wait_s * kept + waited_s - state->counted_s;
        state->recent_s = state->recent_s * kept + passed_s;
    } else {
        state->recent_wait_s = state->recent_s = 0;
    }
    state->counted_s = waited_s;
    page->wait_share = fmin(state->recent_wait_s / fmax(state->recent_s, window_s / 2), 1);
}

void gs_status_publish(gs_control *control) {
    gs_status_page *page = gs_control_status_page(control);
    gs_rank_summary hub = gs_summary_of_hub(control);
    double now = gs_now();
    update_wait_share(&control->status, page, now);
    page->alive_at = now;
    page->setups = control->setup.serial;
    page->progress = control->calls.progress;
    write_summaries(page, &page->hub, &hub, 1);
}

void gs_status_publish_failure(gs_control *control, gradsync_status status) {
    gs_status_page *page = gs_control_status_page(control);
    page->failure = control->failure.message;
    page->status = status;
}

bool gs_status_publish_ranks(gs_control *control, const gs_summaries *part, size_t count) {
    gs_status_page *page = gs_control_status_page(control);
    size_t size = (size_t)control->rank_info.size;
    if (part->first > size || count > size - part->first)
        return false;
    write_summaries(page, page->ranks + part->first, part->items, count);
    if (part->first + count == size)
        page->answered = part->request;
    return true;
}
