/* Keeps NCCL from registering the buffers of a graph capture. backend.h says why. */
#include "backend/cuda_module.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static const char variable[] = "NCCL_GRAPH_REGISTER";
static bool may_be_too_late;

static bool is_turned_off(void) {
    const char *value = getenv(variable);
    return value && strcmp(value, "0") == 0;
}

/* Later, setenv() could race with the program's threads. NCCL reads the variable once, in its first
 * capture, which a copy that is loaded already may have made [misc/param.cc: ncclLoadParam]. */
__attribute__((constructor)) static void turn_off_by_default(void) {
    void *nccl;
    char value[16];
    may_be_too_late = !is_turned_off() && gs_library_find_loaded(&gs_nccl_library, &nccl);
    if (!gs_read_variable(variable, value, sizeof value))
        (void)setenv(variable, "0", true);
}

bool gs_captures_may_register(void) {
    return may_be_too_late || !is_turned_off();
}
