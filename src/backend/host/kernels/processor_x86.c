#include "backend/host/kernels/kernels.h"

#include <cpuid.h>
#include <xmmintrin.h>

enum {
    /* In MXCSR: round to nearest, keep subnormals, and trap nothing. */
    DEFAULT_MODE = 0x1f80,
    EXCEPTION_FLAGS = 0x3f
};

/* Older versions of clang do not know F16C in __builtin_cpu_supports(). */
static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const gs_kernels *gs_fastest_kernels(void) {
    bool capable = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    return capable ? &gs_avx2_kernels : &gs_portable_kernels;
}

void gs_processor_relax(void) {
    _mm_pause();
}

static bool is_default(unsigned mode) {
    return (mode & ~(unsigned)EXCEPTION_FLAGS) == DEFAULT_MODE;
}

unsigned gs_float_mode_enter(void) {
    unsigned mode = _mm_getcsr();
    if (!is_default(mode))
        _mm_setcsr(DEFAULT_MODE);
    return mode;
}

void gs_float_mode_leave(unsigned mode) {
    if (!is_default(mode))
        _mm_setcsr(mode);
}
