/* Fills the library's table of NCCL's functions, and prints the version and the file. This needs no
 * GPU, so it also works with NVIDIA's own libraries. */
#include "backend/cuda/runtime/runtime.h"

#include <stdio.h>

int main(void) {
    gs_nccl nccl;
    char path[PATH_MAX];
    if (gs_nccl_open(&nccl) != GRADSYNC_OK) {
        fprintf(stderr, "%s\n", gradsync_last_error());
        return 1;
    }
    printf("%d.%d.%d %s\n", GS_NCCL_VERSION_PARTS(nccl.version),
           gs_library_path((void *)nccl.ncclGetVersion, path));
    return 0;
}
