/* Pinned host memory, and copies to it that the host does not wait for. */
#include "backend/cuda/comm/comm.h"

#include <stdlib.h>

typedef struct pinned_block {
    gs_pinned base;
    gs_deferred_free deferred;
} pinned_block;

static void destroy_block(void *object) {
    pinned_block *block = object;
    (void)cudaFreeHost(block->base.data);
    free(block);
}

gradsync_status gs_cuda_allocate_pinned(gs_cuda_group *group, size_t bytes, gs_pinned **pinned) {
    /* A kernel's first launch would wait for the device. */
    GS_TRY(gs_cuda_load_kernels(group));
    if (*pinned)
        gs_cuda_free_pinned(group, *pinned);
    *pinned = NULL;
    gs_cuda_free_deferred(group);
    pinned_block *block = malloc(sizeof *block);
    if (!block)
        return gs_out_of_memory("pinned memory");
    *block = (pinned_block){{.bytes = bytes}, {.destroy = destroy_block, .object = block}};
    gradsync_status status = gs_device_allocate_mapped((void **)&block->base.data, bytes);
    if (status == GRADSYNC_OK)
        *pinned = &block->base;
    else
        free(block);
    return status;
}

void gs_cuda_free_pinned(gs_cuda_group *group, gs_pinned *pinned) {
    gs_cuda_free_when_safe(group, &((pinned_block *)pinned)->deferred);
}

gradsync_status gs_cuda_copy_to_pinned(gs_cuda_group *group, const gs_copy_list *list,
                                       cudaStream_t stream) {
    gs_streams *streams = &group->streams;
    gs_stream_operation operation;
    GS_TRY(gs_streams_open_behind(streams, stream, streams->flatten, GS_UNWATCHED, &operation));
    for (const gs_copy *copy = list->of; copy < list->of + list->count; copy++)
        GS_CUDA(cudaMemcpyAsync(copy->to, copy->from, copy->bytes, cudaMemcpyDefault,
                                streams->flatten));
    GS_TRY(gs_streams_launch_mark((gs_progress_mark){(uint64_t *)list->mark, list->value},
                                  streams->flatten));
    return gs_streams_close(&operation, streams->flatten, stream);
}
