/* Stands in for the CUDA module's loader in a build without CUDA. */
#include "backend/backend.h"

gradsync_status gs_cuda_module_load(const gs_cuda_module **module) {
    *module = NULL;
    return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                    "this gradsync was built without CUDA, so it has no "
                    "GPU and no NCCL; set memory to GRADSYNC_MEMORY_HOST");
}
