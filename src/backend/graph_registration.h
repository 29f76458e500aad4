/* NCCL_GRAPH_REGISTER, which the library sets to 0 as it is loaded, unless it is set already.
 *
 * Otherwise a capture registers every buffer that it gives NCCL. That registration outlives the
 * graph and is found by address, so new memory there would get the old pages [register/register.cc:
 * graphRefs]. With NVLS, the capture also waits for other ranks in a way that no abort ends. No
 * field of a communicator's config turns this off. */
#ifndef GRADSYNC_BACKEND_GRAPH_REGISTRATION_H
#define GRADSYNC_BACKEND_GRAPH_REGISTRATION_H

#include <stdbool.h>

/* False only if NCCL is certain to find the variable 0. */
bool gs_captures_may_register(void);

#endif
