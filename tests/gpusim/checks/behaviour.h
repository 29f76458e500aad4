/* What the checks of gpusim's own behaviour share. */
#ifndef GPUSIM_CHECKS_BEHAVIOUR_H
#define GPUSIM_CHECKS_BEHAVIOUR_H

#include "gpusim.h"
#include "harness.h"

gpusim_counts counts(void);
/* These return the number of cases that failed. */
int run_nccl_behaviour(const char *filter);
int run_split_behaviour(const char *filter);

#endif
