#include "backend/host/kernels/kernels.h"

#include <fenv.h>

const gs_kernels *gs_fastest_kernels(void) {
    return &gs_portable_kernels;
}

void gs_processor_relax(void) {}

/* Standard C can set the rounding direction, but not the handling of subnormals. */
unsigned gs_float_mode_enter(void) {
    int mode = fegetround();
    if (mode != FE_TONEAREST)
        fesetround(FE_TONEAREST);
    return (unsigned)mode;
}

void gs_float_mode_leave(unsigned mode) {
    if ((int)mode != FE_TONEAREST)
        fesetround((int)mode);
}
