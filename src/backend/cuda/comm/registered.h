/* Device memory from NCCL's allocator, registered with the communicator. NCCL's behaviour is
 * undefined unless all ranks pass such memory to a collective, or none. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_REGISTERED_H
#define GRADSYNC_BACKEND_CUDA_COMM_REGISTERED_H

#include "backend/cuda/comm/group.h"

/* Starts zeroed. */
typedef struct gs_registered {
    void *data;
    void *handle;                        /* NULL if there is nothing to deregister */
    ncclResult_t (*release)(void *data); /* NULL once the group has taken the memory over */
    unsigned long long capture_id; /* the group's last capture before the memory became its own */
} gs_registered;

/* `what` names the memory's purpose in an error message. */
gradsync_status gs_registered_allocate(gs_cuda_group *group, size_t bytes, const char *what,
                                       gs_registered *memory);
gradsync_status gs_registered_attach(gs_cuda_group *group, gs_registered *memory, size_t bytes);
/* Whether NCCL may hold registrations that the group's captures made of its own accord. */
bool gs_registered_by_captures(const gs_cuda_group *group);
/* Deregisters the memory, or keeps it if NCCL may not let go. No queued work or graph may use it.
 * This and freeing also take memory that was never allocated. */
void gs_registered_detach(gs_cuda_group *group, gs_registered *memory);
/* Hands memory over to the group, which releases it once its communicator has ended. */
gradsync_status gs_registered_keep(gs_cuda_group *group, gs_registered *memory);
/* The memory is detached, or its communicator has ended. */
void gs_registered_free(gs_registered *memory);

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_cuda_allocate(gs_cuda_group *group, size_t bytes, gs_allocation **allocation);
gradsync_status gs_cuda_attach(gs_cuda_group *group, gs_allocation *allocation, bool is_new);
void gs_cuda_deallocate(gs_cuda_group *group, gs_allocation *allocation);

#endif
