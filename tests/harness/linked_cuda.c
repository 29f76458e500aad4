/* For tests that link the library's code statically, and so cannot load the CUDA module. */
#include "backend/cuda_module.h"

gradsync_status gs_cuda_module_load(const gs_cuda_module **module) {
    *module = &gradsync_cuda_module;
    return GRADSYNC_OK;
}
