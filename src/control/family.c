/* Related groups, which share their first failure. */
#include "control/internal.h"

#include "base/text.h"
#include "base/wait.h"
#include "control/protocol.h"

#include <stdlib.h>

/* Starts a failure that came from another group, so that it is marked once however far it spreads.
 */
static const char inherited[] = "a related group failed: ";

typedef struct gs_family {
    pthread_mutex_t lock; /* guards the list; it is taken before a member's own lock */
    gs_control *members;
    _Atomic uint64_t turns;
    _Atomic double overdue_until; /* a teardown has just waited in vain */
    /* The first failure, which is constant once has_failed is set. */
    atomic_bool is_failing, has_failed;
    gs_failure failure;
    char name[GS_GROUP_NAME_SIZE];
    const char *what;
    int rank;
} gs_family;

static void add_member(gs_family *family, gs_control *control) {
    pthread_mutex_lock(&family->lock);
    control->family_link.next = family->members;
    family->members = control;
    pthread_mutex_unlock(&family->lock);
    pthread_mutex_lock(&control->lock);
    control->family_link.family = family;
    if (control->failure.status != GRADSYNC_OK)
        gs_family_fail(control, control->failure.status, NULL, control->failure.message.text);
    pthread_mutex_unlock(&control->lock);
}

gradsync_status gs_control_found_family(gs_control *control) {
    if (control->family_link.family)
        return GRADSYNC_OK;
    gs_family *family = calloc(1, sizeof *family);
    if (!family)
        return gs_out_of_memory("the list of related groups");
    pthread_mutex_init(&family->lock, NULL);
    add_member(family, control);
    return GRADSYNC_OK;
}

void gs_control_relate(gs_control *part, gs_control *parent, const char *name) {
    pthread_mutex_lock(&part->lock);
    gs_format(part->family_link.name, sizeof part->family_link.name, "%s", name);
    gs_make_plain(part->family_link.name);
    memcpy(gs_control_status_page(part)->name, part->family_link.name, GS_GROUP_NAME_SIZE);
    pthread_mutex_unlock(&part->lock);
    add_member(parent->family_link.family, part);
}

void gs_family_leave(gs_control *control) {
    gs_family *family = control->family_link.family;
    if (!family || control->process.is_forked_copy)
        return;
    pthread_mutex_lock(&family->lock);
    gs_control **link = &family->members;
    while (*link != control)
        link = &(*link)->family_link.next;
    *link = control->family_link.next;
    bool was_last = !family->members;
    pthread_mutex_unlock(&family->lock);
    free((void *)control->rank_info.job_ranks);
    if (!was_last)
        return;
    pthread_mutex_destroy(&family->lock);
    free(family);
}

void gs_family_visit(gs_control *control, void (*visit)(gs_control *relative)) {
    gs_family *family = control->family_link.family;
    if (!family)
        return;
    pthread_mutex_lock(&family->lock);
    for (gs_control *member = family->members; member; member = member->family_link.next)
        if (member != control)
            visit(member);
    pthread_mutex_unlock(&family->lock);
}

bool gs_control_has_family(const gs_control *control) {
    return control->family_link.family != NULL;
}

bool gs_control_is_part(const gs_control *control) {
    return control->rank_info.job_ranks != NULL;
}

int gs_own_job_rank(const gs_control *control) {
    return gs_job_rank(&control->rank_info, control->rank_info.rank);
}

uint64_t gs_control_take_turns(gs_control *control, uint64_t turns) {
    gs_family *family = control->family_link.family;
    return family ? (family->turns += turns) - (control->family_link.turns += turns) : 0;
}

double gs_control_teardown_limit(const gs_control *control, double limit_s) {
    const gs_family *family = control->family_link.family;
    return family && gs_running_time() < family->overdue_until ? GS_OVERDUE_TEARDOWN_S : limit_s;
}

void gs_control_note_teardown_overdue(gs_control *control) {
    if (control->family_link.family)
        control->family_link.family->overdue_until = gs_running_time() + GS_OVERDUE_LASTS_S;
}

/* ---- Failure --------------------------------------------------------------------------------- */

static bool is_inherited(const char *text) {
    return strncmp(text, inherited, sizeof inherited - 1) == 0;
}

static void add_name(gs_strbuf *buffer, const char *name) {
    if (*name)
        gs_strbuf_add(buffer, "group \"%s\": ", name);
}

gs_strbuf gs_family_label(const gs_control *control, const gs_failure *failure) {
    gs_strbuf message = {0};
    add_name(&message, control->family_link.name);
    gs_strbuf_add(&message, "%s", failure->message.text);
    if (failure->status == GRADSYNC_ERR_TIMEOUT && control->family_link.family)
        gs_strbuf_add(&message, ". If no rank is stopped or slow, check that all ranks make the "
                                "calls of related groups, ready included, in one order");
    return message;
}

void gs_family_fail(gs_control *control, gradsync_status status, const char *what,
                    const char *text) {
    gs_family *family = control->family_link.family;
    if (!family || atomic_exchange(&family->is_failing, true))
        return;
    family->failure.status = status;
    memcpy(family->failure.message.text, text, strnlen(text, GS_MESSAGE_SIZE - 1));
    memcpy(family->name, control->family_link.name, sizeof family->name);
    family->what = what;
    family->rank = gs_own_job_rank(control);
    family->has_failed = true;
}

bool gs_family_has_failed(const gs_control *control) {
    const gs_family *family = control->family_link.family;
    return family && family->has_failed;
}

gs_failure gs_family_failure(const gs_control *control) {
    const gs_family *family = control->family_link.family;
    if (!family->what && is_inherited(family->failure.message.text))
        return family->failure;
    gs_failure failure = gs_failure_of(family->failure.status, "%s", inherited);
    add_name(&failure.message, family->name);
    if (family->what)
        gs_strbuf_add(&failure.message, "rank %d %s", family->rank, family->what);
    gs_strbuf_add(&failure.message, "%s", family->failure.message.text);
    return failure;
}
