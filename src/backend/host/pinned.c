/* What stands for pinned memory on the host, where a copy to it is complete on return. */
#include "backend/host/host.h"

#include <stdlib.h>

gradsync_status gs_host_allocate_pinned(gs_backend *backend, size_t bytes, gs_pinned **pinned) {
    (void)backend;
    if (!*pinned)
        *pinned = calloc(1, sizeof **pinned);
    if (!*pinned || !gs_pages_resize(*pinned, bytes))
        return gs_out_of_memory("a copy of the tensors");
    return GRADSYNC_OK;
}

void gs_host_free_pinned(gs_backend *backend, gs_pinned *pinned) {
    (void)backend;
    (void)gs_pages_resize(pinned, 0);
    free(pinned);
}

gradsync_status gs_host_copy_to_pinned(gs_backend *backend, const gs_copy_list *list,
                                       gradsync_stream stream) {
    (void)backend, (void)stream;
    for (const gs_copy *copy = list->of; copy < list->of + list->count; copy++)
        memcpy(copy->to, copy->from, copy->bytes);
    *list->mark = list->value;
    return GRADSYNC_OK;
}
