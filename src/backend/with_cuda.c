/* Loads the CUDA module when it is first asked for. */
#include "backend/cuda_module.h"

#include <dlfcn.h>
#include <libgen.h>
#include <pthread.h>
#include <stdio.h>

/* The runtime's ABI differs between major versions of CUDA, so each has a module of its own. */
typedef struct variant {
    int major;
    const char *module;
    gs_library runtime;
} variant;

#define RUNTIME(major)                                                                             \
    {                                                                                              \
        "the CUDA runtime", "libcudart.so." GS_TEXT(major), GRADSYNC_CUDART_DIRECTORY,             \
            GRADSYNC_ERR_CUDA, NULL                                                                \
    }

static const variant variants[] = {
#if GRADSYNC_PORTABLE
    /* The older one wins a tie, since it also runs on the newer one's driver. */
    {12, "libgradsync_cuda12.so", RUNTIME(12)},
    {13, "libgradsync_cuda13.so", RUNTIME(13)},
#else
    {GRADSYNC_CUDA_MAJOR, "libgradsync_cuda.so", RUNTIME(GRADSYNC_CUDA_MAJOR)},
#endif
};
static const variant *const variants_end = variants + sizeof variants / sizeof *variants;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const variant *chosen;
static const gs_cuda_module *loaded;

static const variant *preferred(void) {
    const variant *best = variants;
    for (const variant *other = variants + 1; other < variants_end; other++)
        if (gs_library_preference(&other->runtime) > gs_library_preference(&best->runtime))
            best = other;
    return best;
}

/* Left to the module, the loader would look for the runtime on its own path only. */
static gradsync_status open_runtime(void) {
    void *handle;
    chosen = preferred();
    if (!GRADSYNC_PORTABLE || gs_library_preference(&chosen->runtime) > 0)
        return gs_library_open(&chosen->runtime, &handle);
    for (const variant *tried = variants; tried < variants_end; tried++)
        if (gs_library_open(&tried->runtime, &handle) == GRADSYNC_OK) {
            chosen = tried;
            return GRADSYNC_OK;
        }
    return gs_error(
        GRADSYNC_ERR_CUDA,
        "the CUDA runtime could not be loaded: neither this Python environment nor the "
        "loader's path has a usable libcudart.so.12 or libcudart.so.13; install PyTorch "
        "for CUDA 12 or 13, or add the runtime's directory to LD_LIBRARY_PATH");
}

static gradsync_status open_module(void) {
    GS_TRY(open_runtime());
    char library[PATH_MAX], path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", dirname(gs_library_path(&loaded, library)),
             chosen->module);
    /* The loader refuses a module of another build: see exports.map. */
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    loaded = handle ? dlsym(handle, "gradsync_cuda_module") : NULL;
    if (loaded)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_CUDA,
                    "gradsync's CUDA backend could not be loaded (%s); %s must come from the same "
                    "build as the library beside it, and needs the runtime of CUDA %d",
                    dlerror(), path, chosen->major);
}

const gs_library *gs_cuda_runtime(void) {
    pthread_mutex_lock(&lock);
    const variant *current = loaded ? chosen : preferred();
    pthread_mutex_unlock(&lock);
    return &current->runtime;
}

gradsync_status gs_cuda_module_load(const gs_cuda_module **module) {
    pthread_mutex_lock(&lock);
    gradsync_status status = loaded ? GRADSYNC_OK : open_module();
    *module = loaded;
    pthread_mutex_unlock(&lock);
    if (status == GRADSYNC_OK)
        return status;
    return gs_error(GRADSYNC_ERR_CUDA,
                    "%s; to run without a GPU, set memory to GRADSYNC_MEMORY_HOST",
                    gradsync_last_error());
}
