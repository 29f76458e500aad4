/* What happens to a process's groups when it forks or exits. */
#include "control/internal.h"

#include "net/net.h"

#include <stdlib.h>

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static gs_control *groups;
static bool watches_forks, watches_exit;
static int exit_status;

static void lock_list(void) {
    pthread_mutex_lock(&list_lock);
}

static void unlock_list(void) {
    pthread_mutex_unlock(&list_lock);
}

static void mark_forked_copy(gs_control *control) {
    static const char message[] = "the group belongs to the process that this one was forked from";
    control->process.is_forked_copy = true;
    control->failure.quiesce = NULL;
    control->member.uplink.is_open = false;
    memcpy(control->failure.message.text, message, sizeof message);
    control->failure.status = GRADSYNC_ERR_SYSTEM;
}

/* A group of one that does nothing in the background is whole in the child too. */
static void start_child(void) {
    gs_descriptor_close_all();
    for (gs_control *control = groups; control; control = control->process.next) {
        pthread_mutex_init(&control->lock, NULL);
        gs_status_file_detach(&control->status.file);
        control->failure.log_line = NULL; /* its thread is not in the child */
        if (control->rank_info.size > 1 || control->failure.quiesce)
            mark_forked_copy(control);
    }
    unlock_list();
}

bool gs_control_is_forked_copy(const gs_control *control) {
    return control->process.is_forked_copy;
}

static void note_exit(int status, void *unused) {
    (void)unused;
    exit_status = status;
}

/* Waits only briefly for the lock, because a signal handler may call exit() on the thread that
 * holds it. */
static bool becomes_free(pthread_mutex_t *lock) {
    for (int tries = 0; tries < 100; tries++, gs_sleep(0.002)) {
        if (pthread_mutex_trylock(lock) == 0)
            return pthread_mutex_unlock(lock) == 0;
    }
    return false;
}

static void for_each_group_at_exit(void (*visit)(gs_control *)) {
    if (!becomes_free(&list_lock))
        return;
    lock_list();
    for (gs_control *control = groups; control; control = control->process.next) {
        if (!control->process.is_forked_copy && becomes_free(&control->lock))
            visit(control);
    }
    unlock_list();
}

static void stop_background_work(gs_control *control) {
    if (!control->process.uses_caller_memory)
        return;
    gs_abort_request(control, GRADSYNC_ERR_PEER, "exited in the middle of a step", "");
    (void)gs_control_status(control);
}

static void stop_background_work_at_exit(void) {
    for_each_group_at_exit(stop_background_work);
}

/* Exit handlers run in reverse order, so this one is installed as late as possible: the program's
 * own, and its static destructors, may free the tensors. */
void gs_control_set_uses_caller_memory(gs_control *control, bool uses) {
    static atomic_bool is_installed;
    control->process.uses_caller_memory = uses;
    if (uses && !is_installed && !atomic_exchange(&is_installed, true))
        (void)atexit(stop_background_work_at_exit);
}

/* A process that exits with status 0 leaves its groups, so that the other ranks can complete its
 * last call. With any other status it counts as dead. */
static void leave(gs_control *control) {
    gs_failure_flush(control);
    if (exit_status == 0 && control->rank_info.size > 1)
        gs_control_disconnect(control, GS_REPORT_EXITED);
}

/* This is a destructor so that it runs after the program's own exit handlers. */
__attribute__((destructor)) static void leave_at_exit(void) {
    for_each_group_at_exit(leave);
}

gradsync_status gs_fork_list_prepare(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static atomic_bool is_prepared;
    if (is_prepared)
        return GRADSYNC_OK;
    pthread_mutex_lock(&lock);
    watches_forks = watches_forks || !pthread_atfork(lock_list, unlock_list, start_child);
    watches_exit = watches_exit || !on_exit(note_exit, NULL);
    is_prepared = watches_forks && watches_exit;
    pthread_mutex_unlock(&lock);
    return is_prepared ? GRADSYNC_OK : gs_out_of_memory("the fork and exit handlers");
}

void gs_fork_list_add(gs_control *control) {
    lock_list();
    control->process.next = groups;
    groups = control;
    unlock_list();
}

void gs_fork_list_remove(gs_control *control) {
    lock_list();
    gs_control **link = &groups;
    while (*link != control)
        link = &(*link)->process.next;
    *link = control->process.next;
    unlock_list();
}
