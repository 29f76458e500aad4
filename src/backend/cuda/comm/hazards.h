/* Settings and uses of NCCL under which a job can hang, whatever the watchdog does. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_HAZARDS_H
#define GRADSYNC_BACKEND_CUDA_COMM_HAZARDS_H

#include "control/control.h"

#include <stdatomic.h>

/* Warns of NCCL's environment variables. */
void gs_nccl_check_variables(const gs_membership *membership);

/* Whether a capture takes a reference of its own to a registered buffer. */
bool gs_nccl_graphs_register(void);

/* Counts a communicator on the current GPU. Unless it is a part's, warns if the process has another
 * one there. The caller decrements *counter when the communicator ends, unless it is NULL. */
gradsync_status gs_nccl_count_communicator(gs_control *control, atomic_int **counter);

#endif
