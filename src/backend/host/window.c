#include "backend/host/window.h"

#include "backend/host/memory.h"
#include "backend/host/room.h"
#include "net/descriptor.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* The memory starts private, and stays so in a group that does not communicate. A forked child
 * inherits it then, since such a group works there too. */
gradsync_status gs_host_allocate(gs_backend *backend, size_t bytes, gs_allocation **allocation) {
    (void)backend;
    gs_window *window = malloc(sizeof *window);
    if (!window)
        return gs_out_of_memory("an allocation");
    size_t stride = gs_round_up(bytes, page_bytes());
    void *data = mmap(NULL, stride, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) {
        gs_set_error("cannot map %zu bytes of memory: %s", bytes, strerror(errno));
        free(window);
        return GRADSYNC_ERR_MEMORY;
    }
    *window = (gs_window){.base = {.data = data, .bytes = bytes}, .stride = stride};
    *allocation = &window->base;
    return GRADSYNC_OK;
}

static void unmap_peers(gs_window *window) {
    gs_shared_unmap(window->copies, (size_t)window->ranks * window->stride);
    gs_shared_unmap(window->spare, window->stride);
    window->spare = window->copies = NULL;
}

/* The program's own mapping is replaced last, so that a failure leaves its contents intact. */
static gradsync_status share(gs_window *window, gs_control *control, int descriptor, bool is_new) {
    size_t stride = window->stride, at = (size_t)gs_control_membership(control)->rank * stride;
    /* Each rank allocates its own copy, so that the pages lie near its processor. */
    GS_TRY(gs_shared_allocate(control, descriptor, at, stride));
    GS_TRY(gs_control_barrier(control));
    void *copies = NULL, *own = window->base.data;
    GS_TRY(gs_shared_map_part(control, descriptor, 0, (size_t)window->ranks * stride,
                              MAP_SHARED | MAP_POPULATE, &copies));
    window->copies = copies;
    GS_TRY(gs_shared_map_part(control, descriptor, at, stride, MAP_PRIVATE, &window->spare));
    if (!is_new)
        memcpy(window->copies + at, own, stride);
    return gs_shared_map_part(control, descriptor, at, stride,
                              MAP_SHARED | MAP_POPULATE | MAP_FIXED, &own);
}

gradsync_status gs_window_attach(gs_window *window, const gs_channel *channel, bool is_new) {
    unmap_peers(window);
    window->ranks = channel->ranks;
    if (is_new || channel->counters)
        GS_TRY(gs_require_room(window->base.bytes, window->ranks));
    if (!channel->counters)
        return GRADSYNC_OK;
    int descriptor;
    gradsync_status status =
        gs_shared_create(channel->control, (size_t)window->ranks * window->stride, &descriptor);
    if (status == GRADSYNC_OK)
        status = share(window, channel->control, descriptor, is_new);
    gs_descriptor_close(&descriptor);
    return status;
}

/* Writes a byte without changing it, even if another thread does. Clang would turn an atomic OR
 * with 0 into a load. */
static void rewrite(volatile atomic_uchar *byte) {
    for (unsigned char seen = *byte; !atomic_compare_exchange_weak(byte, &seen, seen);) {
    }
}

/* The file keeps its contents, because a peer that has not heard of the failure may still read
 * them, and must not find other values there. */
void gs_window_cut_off(gs_window *window) {
    char *data = window->base.data;
    size_t stride = window->stride;
    if (!window->spare ||
        mremap(window->spare, stride, stride, MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED)
        return;
    window->spare = NULL;
    /* A private page follows the file until it is first written. */
    for (size_t at = 0, page = page_bytes(); at < stride; at += page)
        rewrite((atomic_uchar *)(data + at));
}

void gs_host_deallocate(gs_backend *backend, gs_allocation *allocation) {
    (void)backend;
    gs_window *window = (gs_window *)allocation;
    unmap_peers(window);
    munmap(allocation->data, window->stride);
    free(window);
}
