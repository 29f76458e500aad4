/* Checking and comparing the lists of tensors that recovery, checkpoints and snapshots take. */
#include "core/group/group.h"

#include "base/dtype.h"
#include "base/sized.h"

#include <stdio.h>
#include <stdlib.h>

gs_byte_range gs_part_of_rank(const gradsync_tensor *tensor, int rank, int ranks) {
    size_t size = gs_dtype_size(tensor->dtype), bytes = tensor->count * size;
    if (!tensor->sharded)
        return (gs_byte_range){0, bytes};
    size_t offset, count;
    gs_shard_range(tensor->count, rank, ranks, &offset, &count);
    return (gs_byte_range){offset * size, count * size};
}

gradsync_status gs_check_tensor_name(const char *name, size_t index) {
    if (!name || !*name)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "the name of tensor %zu is %s", index,
                        name ? "empty" : "NULL");
    if (strnlen(name, GRADSYNC_MAX_NAME_LENGTH + 1) > GRADSYNC_MAX_NAME_LENGTH)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "the name \"%.64s...\" is longer than the limit of %d bytes", name,
                        GRADSYNC_MAX_NAME_LENGTH);
    return GRADSYNC_OK;
}

/* The messages of the next three functions continue the tensor's name. */
static gradsync_status check_shape(const gradsync_tensor *tensor) {
    char text[GS_SHAPE_TEXT_SIZE];
    if (tensor->num_dimensions > GS_MAX_DIMENSIONS)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "has num_dimensions %zu; the limit is %d",
                        tensor->num_dimensions, GS_MAX_DIMENSIONS);
    if (!tensor->shape && tensor->num_dimensions > 1)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "has num_dimensions %zu, but its shape is NULL",
                        tensor->num_dimensions);
    gs_shape shape = gs_shape_of(tensor);
    if (gs_shape_count(&shape) != tensor->count)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "has count %zu, which does not fit its shape %s",
                        tensor->count, gs_shape_text(&shape, text));
    return GRADSYNC_OK;
}

static gradsync_status check_data(const gradsync_group *group, const gradsync_tensor *tensor) {
    const gs_rank_info *place = gs_rank_info_of(group);
    gs_backend *backend = gs_backend_of(group);
    if (gs_part_of_rank(tensor, place->rank, place->size).bytes == 0)
        return GRADSYNC_OK;
    if (!tensor->on_host || !tensor->data || !backend->ops->has_streams)
        return gs_group_check_buffer(group, tensor->data, tensor->dtype);
    gradsync_status status = backend->ops->check_memory(backend, tensor->data);
    if (status == GRADSYNC_OK)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "is in GPU memory, but has on_host set");
    return status == GRADSYNC_ERR_ARGUMENT ? GRADSYNC_OK : status;
}

static gradsync_status check_tensor(const gradsync_group *group, const gradsync_tensor *tensor) {
    size_t size = gs_dtype_size(tensor->dtype);
    if (size == 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "has dtype %d, which is no gradsync_dtype",
                        (int)tensor->dtype);
    if (tensor->count > PTRDIFF_MAX / size)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "has count %zu, which is more than memory can hold",
                        tensor->count);
    GS_TRY(check_shape(tensor));
    return check_data(group, tensor);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static gradsync_status check_distinct_names(const gs_tensor_list *list) {
    const char **names = (const char **)calloc(list->count + 1, sizeof *names);
    if (!names)
        return gs_out_of_memory("the list of tensors");
    for (size_t i = 0; i < list->count; i++)
        names[i] = list->of[i].name;
    qsort((void *)names, list->count, sizeof *names, compare_names);
    gradsync_status status = GRADSYNC_OK;
    for (size_t i = 1; i < list->count && status == GRADSYNC_OK; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            status = gs_error(GRADSYNC_ERR_ARGUMENT, "two tensors have the name \"%s\"", names[i]);
    free((void *)names);
    return status;
}

gradsync_status gs_tensor_read(const gradsync_group *group, const gradsync_tensor *tensors,
                               size_t index, gradsync_tensor *tensor) {
    GS_TRY(gs_read_element("gradsync_tensor", tensors, index, tensor, sizeof *tensor));
    GS_TRY(gs_check_tensor_name(tensor->name, index));
    gradsync_status status = check_tensor(group, tensor);
    return status == GRADSYNC_OK ? status : gs_prefix_error(status, "tensor \"%s\"", tensor->name);
}

gradsync_status gs_tensor_list_read(const gradsync_group *group, const gradsync_tensor *tensors,
                                    size_t num_tensors, gs_tensor_list *list) {
    *list = (gs_tensor_list){0};
    if (!tensors && num_tensors > 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "tensors is NULL");
    if (num_tensors > GRADSYNC_MAX_TENSORS)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "num_tensors is %zu; the limit is %d", num_tensors,
                        GRADSYNC_MAX_TENSORS);
    list->of = calloc(num_tensors + 1, sizeof *list->of);
    if (!list->of)
        return gs_out_of_memory("the list of tensors");
    for (; list->count < num_tensors; list->count++)
        GS_TRY(gs_tensor_read(group, tensors, list->count, &list->of[list->count]));
    return check_distinct_names(list);
}

void gs_tensor_list_free(gs_tensor_list *list) {
    free(list->of);
    *list = (gs_tensor_list){0};
}

void gs_tensor_list_describe(const void *list, size_t index, char *text, size_t capacity) {
    const gs_tensor_list *tensors = list;
    if (index == 0) {
        snprintf(text, capacity, "%zu tensors", tensors->count);
        return;
    }
    const gradsync_tensor *tensor = &tensors->of[index - 1];
    gs_shape shape = gs_shape_of(tensor);
    char shape_text[GS_SHAPE_TEXT_SIZE];
    snprintf(text, capacity, "tensor %zu = \"%s\" of %zu %s%s%s%s%s", index - 1, tensor->name,
             tensor->count, gs_dtype_name(tensor->dtype), tensor->sharded ? ", sharded" : "",
             tensor->on_host ? ", on_host" : "", tensor->shape ? ", shaped " : "",
             tensor->shape ? gs_shape_text(&shape, shape_text) : "");
}

gradsync_status gs_tensor_list_compare(gs_control *control, const char *subject,
                                       const gs_tensor_list *list) {
    return gs_require_agreement(control, subject, list->count + 1, gs_tensor_list_describe, list);
}
