/* A group once it exists: queries, failure, and the checks that its calls share. */
#include "core/group/group.h"

#include "base/dtype.h"

int gradsync_rank(const gradsync_group *group) {
    return group ? gs_membership_of(group)->rank : -1;
}

int gradsync_local_rank(const gradsync_group *group) {
    return group ? gs_membership_of(group)->local_rank : -1;
}

int gradsync_num_workers(const gradsync_group *group) {
    return group ? gs_membership_of(group)->size : 0;
}

bool gradsync_is_distributed(const gradsync_group *group) {
    return gradsync_num_workers(group) > 1;
}

int gradsync_device(const gradsync_group *group) {
    return group ? gs_backend_of(group)->device : -1;
}

gradsync_status gradsync_set_timeout(gradsync_group *group, double timeout_s) {
    GS_TRY(gs_group_check(group));
    if (!(timeout_s > 0))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "timeout_s is %g; it must be positive or INFINITY",
                        timeout_s);
    gs_control_set_timeout(gs_control_of(group), timeout_s);
    return GRADSYNC_OK;
}

gs_control *gs_group_hold_control(const gradsync_group *group) {
    ((gradsync_group *)group)->control_holders++;
    return gs_control_of(group);
}

void gs_group_release_control(const gradsync_group *group) {
    ((gradsync_group *)group)->control_holders--;
}

gradsync_status gs_group_check_between_steps(const gradsync_group *group, const char *call) {
    GS_TRY(gs_group_check(group));
    if (group->open_operation)
        return gs_error(
            GRADSYNC_ERR_ORDER,
            "%s cannot come in the middle of a step; call gradsync_reducer_finish first", call);
    return GRADSYNC_OK;
}

gradsync_status gs_group_check_root(const gradsync_group *group, int root) {
    if (root < 0 || root >= gs_membership_of(group)->size)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "root is %d, but the ranks are 0 to %d", root,
                        gs_membership_of(group)->size - 1);
    return GRADSYNC_OK;
}

gradsync_status gs_group_check_buffer(const gradsync_group *group, const void *data,
                                      gradsync_dtype dtype) {
    if (!data)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "is NULL");
    if ((uintptr_t)data & (gs_dtype_size(dtype) - 1))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "is at %p, which is not aligned to the %zu bytes of %s", data,
                        gs_dtype_size(dtype), gs_dtype_name(dtype));
    if (!gs_backend_of(group)->ops->check_memory)
        return GRADSYNC_OK;
    gradsync_status status = gs_backend_of(group)->ops->check_memory(gs_backend_of(group), data);
    if (status == GRADSYNC_ERR_ARGUMENT)
        return gs_error(status, "is %s", gradsync_last_error());
    return gs_group_propagate(group, status);
}

gradsync_status gs_group_propagate_and_drain(const gradsync_group *group, gradsync_status status,
                                             gradsync_stream stream) {
    status = gs_group_propagate(group, status);
    if (gs_is_failure(status) && !gs_control_is_forked_copy(gs_control_of(group)))
        gs_backend_of(group)->ops->drain(gs_backend_of(group), stream);
    return status;
}

gradsync_status gs_group_check_not_captured(const gradsync_group *group) {
    gs_backend *backend = gs_backend_of(group);
    if (!backend->ops->check_not_captured)
        return GRADSYNC_OK;
    return gs_group_propagate(group, backend->ops->check_not_captured(backend));
}

gradsync_status gs_group_wait(const gradsync_group *group) {
    gs_backend *backend = gs_backend_of(group);
    if (backend->ops->wait)
        GS_TRY(gs_group_propagate(group, backend->ops->wait(backend)));
    return gs_control_status(gs_control_of(group));
}
