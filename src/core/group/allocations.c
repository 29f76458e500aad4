/* gradsync_allocate(), and the memory that a group has given out. */
#include "core/group/group.h"

#include "base/log.h"

gradsync_status gs_allocation_find(const gradsync_group *group, const void *data, size_t bytes,
                                   gs_allocation **found) {
    uintptr_t begin = (uintptr_t)data, end = begin + bytes;
    *found = NULL;
    for (gs_allocation *each = group->allocations; each && bytes > 0; each = each->next) {
        uintptr_t its_begin = (uintptr_t)each->data, its_end = its_begin + each->bytes;
        if (end <= its_begin || begin >= its_end)
            continue;
        if (begin < its_begin || end > its_end)
            return gs_error(GRADSYNC_ERR_ARGUMENT,
                            "is %zu bytes at %p, and lies only partly in the %zu bytes that "
                            "gradsync_allocate gave at %p",
                            bytes, data, each->bytes, (void *)each->data);
        *found = each;
        break;
    }
    return GRADSYNC_OK;
}

gs_allocation *gs_allocation_at(const gradsync_group *group, const void *byte) {
    gs_allocation *found;
    (void)gs_allocation_find(group, byte, 1, &found);
    return found;
}

static gradsync_status allocate(gradsync_group *group, size_t bytes, gs_allocation **allocation) {
    gs_backend *backend = gs_backend_of(group);
    GS_TRY(gs_operation_issue(group, (gs_call){.kind = GS_CALL_ALLOCATE, .count = bytes}, NULL));
    /* Allocating may wait for the process's other GPUs, so none may be waiting for another. */
    GS_TRY(gs_group_wait(group));
    GS_TRY(gs_control_barrier(backend->control));
    if (bytes == 0)
        return GRADSYNC_OK;
    GS_TRY(backend->ops->allocate(backend, bytes, allocation));
    GS_TRY(backend->ops->attach(backend, *allocation, true));
    /* The barrier makes the call fail on all ranks if one has no memory. */
    return gs_control_barrier(backend->control);
}

gradsync_status gradsync_allocate(gradsync_group *group, size_t bytes, void **data) {
    if (!data)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "the pointer that receives the data is NULL");
    *data = NULL;
    GS_TRY(gs_group_check_between_steps(group, "allocate"));
    if (bytes > PTRDIFF_MAX)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "bytes is %zu, which is more than memory can hold",
                        bytes);
    gs_allocation *allocation = NULL;
    gradsync_status status =
        gs_group_return(group, allocate(group, bytes, &allocation), GS_NO_STREAM);
    if (!allocation)
        return status;
    if (status != GRADSYNC_OK) {
        gs_backend_of(group)->ops->deallocate(gs_backend_of(group), allocation);
        return gs_group_check(group);
    }
    allocation->number = ++group->last_allocation;
    gs_allocation **end = &group->allocations;
    while (*end)
        end = &(*end)->next;
    *end = allocation;
    *data = allocation->data;
    return GRADSYNC_OK;
}

static void release(gradsync_group *group, gs_allocation **link) {
    gs_allocation *allocation = *link;
    *link = allocation->next;
    gs_backend_of(group)->ops->deallocate(gs_backend_of(group), allocation);
}

static gradsync_reducer *find_user(const gradsync_group *group, const gs_allocation *allocation,
                                   const char **name) {
    return group->reducer_calls ? group->reducer_calls->find_user(group, allocation, name) : NULL;
}

void gradsync_free(gradsync_group *group, void *data) {
    if (!group || !data || gs_control_is_forked_copy(gs_control_of(group)))
        return;
    int rank = gs_own_job_rank(gs_control_of(group));
    gs_allocation **link = &group->allocations;
    while (*link && ((*link)->data != data || (*link)->is_freed))
        link = &(*link)->next;
    if (!*link) {
        gs_log(GS_LOG_WARN, rank,
               "gradsync_free ignores %p, which this group has not allocated or has freed already",
               data);
        return;
    }
    const char *name;
    if (!find_user(group, *link, &name)) {
        release(group, link);
        return;
    }
    (*link)->is_freed = true;
    gs_log(GS_LOG_WARN, rank,
           "gradsync_free keeps %p until the reducer of tensor \"%s\", which lies there, has been "
           "destroyed",
           data, name);
}

void gs_allocations_free_unused(gradsync_group *group) {
    gradsync_group *each = group;
    do {
        for (gs_allocation **link = &each->allocations; *link;)
            if ((*link)->is_freed && !find_user(each, *link, &(const char *){NULL}))
                release(each, link);
            else
                link = &(*link)->next;
        each = each->next_related;
    } while (each != group);
}

void gs_allocations_free(gradsync_group *group) {
    while (group->allocations) {
        gradsync_reducer *user = find_user(group, group->allocations, &(const char *){NULL});
        if (user)
            group->reducer_calls->detach(user);
        else
            release(group, &group->allocations);
    }
}

void gs_allocations_renumber(gradsync_group *group) {
    group->last_allocation = 0;
    for (gs_allocation *each = group->allocations; each; each = each->next)
        each->number = ++group->last_allocation;
}

gradsync_status gs_allocations_attach(gradsync_group *group) {
    gs_backend *backend = gs_backend_of(group);
    for (gs_allocation *each = group->allocations; each; each = each->next)
        GS_TRY(backend->ops->attach(backend, each, false));
    return group->allocations ? gs_control_barrier(backend->control) : GRADSYNC_OK;
}
