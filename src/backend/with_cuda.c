/* Loads the CUDA module when it is first asked for. */
#include "backend/cuda_module.h"

#include <dlfcn.h>
#include <libgen.h>
#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const gs_cuda_module *loaded;

static gradsync_status open_module(void) {
    void *handle;
    /* Otherwise the loader would look for the runtime on its own path only. */
    GS_TRY(gs_library_open(&gs_cudart_library, &handle));
    char library[PATH_MAX], path[PATH_MAX + sizeof GRADSYNC_CUDA_MODULE];
    snprintf(path, sizeof path, "%s/" GRADSYNC_CUDA_MODULE,
             dirname(gs_library_path(&loaded, library)));
    /* The loader refuses a module of another build: see exports.map. */
    handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    loaded = handle ? dlsym(handle, "gradsync_cuda_module") : NULL;
    if (loaded)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_CUDA,
                    "gradsync's CUDA backend could not be loaded (%s); %s must come from the same "
                    "build as the library beside it, and needs the runtime of "
                    "CUDA " GS_TEXT(GRADSYNC_CUDA_MAJOR),
                    dlerror(), path);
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
