/* The command's use of a GPU, in a build without CUDA. */
#include "cli/measure/measure.h"

void cli_gpu_describe(int device, cli_gpu_facts *facts) {
    (void)device;
    *facts = (cli_gpu_facts){"-", "-", "-"};
}

void cli_gpu_print_libraries(void) {}

bool cli_gpu_expected(void) {
    return false;
}

const cli_memory *cli_gpu_memory(void) {
    return NULL;
}
