/* Opens NCCL, checks its version, and fills the table through which it is called. */
#include "backend/cuda/runtime/runtime.h"

#include "backend/cuda_module.h"

#define SYMBOL(function) GS_SYMBOL(gs_nccl, function)

gradsync_status gs_nccl_open(gs_nccl *nccl) {
    static const gs_symbol version_symbol[] = {SYMBOL(ncclGetVersion){0}};
    static const gs_symbol symbols[] = {GS_NCCL_FUNCTIONS(SYMBOL){0}};
    void *handle;
    GS_TRY(gs_library_open(&gs_nccl_library, &handle));
    /* The version comes first, since it explains a missing function. */
    GS_TRY(gs_library_bind(&gs_nccl_library, handle, version_symbol, nccl));
    if (nccl->ncclGetVersion(&nccl->version) == ncclSuccess &&
        nccl->version >= GRADSYNC_OLDEST_NCCL_CODE)
        return gs_library_bind(&gs_nccl_library, handle, symbols, nccl);
    char path[PATH_MAX];
    const char *built_with = gs_nccl_library.build_directory;
    return gs_error(GRADSYNC_ERR_NCCL,
                    "the NCCL in %s is version %d.%d.%d, and must be " GRADSYNC_OLDEST_NCCL
                    " or later; run pip install 'nvidia-nccl-cu%d>=" GRADSYNC_OLDEST_NCCL
                    "', and unless that replaces this file, put the package's nvidia/nccl/lib "
                    "first on LD_LIBRARY_PATH%s%s",
                    gs_library_path((void *)nccl->ncclGetVersion, path),
                    GS_NCCL_VERSION_PARTS(nccl->version), GRADSYNC_CUDA_MAJOR,
                    *built_with ? "; the build used the NCCL in " : "", built_with);
}
