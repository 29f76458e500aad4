/* Where NCCL's versions differ. GPUSIM_NCCL_VERSION chooses one. Each rule's value is the first
 * version that has it. */
#ifndef GPUSIM_NCCL_VERSION_H
#define GPUSIM_NCCL_VERSION_H

#include "core/process.h"

#include <nccl.h>

typedef enum nccl_rule {
    /* Before, a pending call lived in the storage of the thread that made it [2.26.6 group.cc:
     * ncclGroupJobMain; 2.27.3 group.cc: ncclGroupEndInternal]. */
    IS_SIMULATED = NCCL_VERSION(2, 27, 3),
    /* Before, a connection that failed raised the communicator's abort flag [2.27.7 and 2.28.3
     * group.cc: asyncJobLaunch]. */
    CONNECTS_WITHOUT_ABORTING = NCCL_VERSION(2, 28, 0)
} nccl_rule;

static inline int simulated_version(void) {
    return sim_settings.nccl_version ? sim_settings.nccl_version : NCCL_VERSION_CODE;
}

static inline bool version_has(nccl_rule rule) {
    return simulated_version() >= (int)rule;
}

/* The stand-in exports every call whatever the version, so it refuses the newer ones when made. */
static inline void require_version(int minor, const char *feature) {
    if (simulated_version() < NCCL_VERSION(2, minor, 0))
        sim_violation("%s came with NCCL 2.%d, and GPUSIM_NCCL_VERSION is %d [nccl.h]", feature,
                      minor, simulated_version());
}

#endif
