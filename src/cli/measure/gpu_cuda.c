/* The command's own use of CUDA. */
#include "cli/measure/measure.h"

#include "backend/cuda_module.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The command may get the runtime of CUDA 12 or 13, so these must be the same in both. */
#define CUDART_FUNCTIONS(X)                                                                        \
    X(cudaDriverGetVersion)                                                                        \
    X(cudaFree)                                                                                    \
    X(cudaFreeHost)                                                                                \
    X(cudaGetErrorString)                                                                          \
    X(cudaMalloc)                                                                                  \
    X(cudaMallocHost)                                                                              \
    X(cudaMemcpyAsync)                                                                             \
    X(cudaMemsetAsync)                                                                             \
    X(cudaStreamCreateWithFlags)                                                                   \
    X(cudaStreamDestroy)                                                                           \
    X(cudaStreamSynchronize)
#define SYMBOL(function) GS_SYMBOL(cudart_table, function)

typedef struct cudart_table {
    CUDART_FUNCTIONS(GS_FUNCTION_POINTER)
} cudart_table;

static cudart_table cudart;

/* The command is not linked against the runtime, so that it starts on a machine without one. */
static gradsync_status bind_cudart(void) {
    static const gs_symbol symbols[] = {CUDART_FUNCTIONS(SYMBOL){0}};
    void *handle;
    const gs_library *runtime = gs_cuda_runtime();
    GS_TRY(gs_library_open(runtime, &handle));
    return gs_library_bind(runtime, handle, symbols, &cudart);
}

/* NULL if the process has not loaded the library. */
static void *find_loaded(const gs_library *library, const char *symbol) {
    void *handle;
    return gs_library_find_loaded(library, &handle) ? dlsym(handle, symbol) : NULL;
}

static const char driver_file[] = "/proc/driver/nvidia/version";

/* Its first line holds the release, such as 580.65.06, which the runtime API does not give. */
static void read_driver_release(char release[16]) {
    char line[256] = "";
    FILE *file = fopen(driver_file, "r");
    if (!file)
        return;
    char *rest = fgets(line, sizeof line, file);
    fclose(file);
    for (char *word; !*release && (word = strsep(&rest, " "));)
        if (strchr(word, '.') && !word[strspn(word, "0123456789.")])
            snprintf(release, 16, "%.14s ", word);
}

static void describe_gpu_and_driver(int device, cli_gpu_facts *facts) {
    const gs_cuda_module *module;
    char name[65];
    if (device >= 0 && gs_cuda_module_load(&module) == GRADSYNC_OK &&
        module->device_name(device, name, sizeof name))
        snprintf(facts->gpu, sizeof facts->gpu, "%d: %s", device, name);
    char release[16] = "";
    read_driver_release(release);
    int version = 0;
    if (cudart.cudaDriverGetVersion(&version) == cudaSuccess && version > 0)
        snprintf(facts->driver, sizeof facts->driver, "%sCUDA %d.%d", release, version / 1000 % 100,
                 version % 1000 / 10);
}

void cli_gpu_describe(int device, cli_gpu_facts *facts) {
    *facts = (cli_gpu_facts){"-", "-", "-"};
    if (find_loaded(gs_cuda_runtime(), "cudaMalloc") && bind_cudart() == GRADSYNC_OK)
        describe_gpu_and_driver(device, facts);
    __typeof__(&ncclGetVersion) get_version = find_loaded(&gs_nccl_library, "ncclGetVersion");
    int version;
    if (get_version && get_version(&version) == ncclSuccess)
        snprintf(facts->nccl, sizeof facts->nccl, "%d.%d.%d", version / 10000, version / 100 % 100,
                 version % 100);
}

static void print_library(const char *title, const void *address) {
    char path[PATH_MAX];
    if (address)
        printf("%s: %s\n", title, gs_library_path(address, path));
}

void cli_gpu_print_libraries(void) {
    print_library("CUDA runtime", find_loaded(gs_cuda_runtime(), "cudaMalloc"));
    print_library("NCCL", find_loaded(&gs_nccl_library, "ncclGetVersion"));
}

bool cli_gpu_expected(void) {
    return gradsync_device_count() > 0 || access(driver_file, F_OK) == 0;
}

static cudaStream_t stream;
static void *window; /* pinned */
static cudaError_t first_error;
static const char *failed_call;

static void note(cudaError_t error, const char *call) {
    if (first_error == cudaSuccess) {
        first_error = error;
        failed_call = call;
    }
}

static gradsync_status status(void) {
    if (first_error == cudaSuccess)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_CUDA, "%s failed: %s", failed_call,
                    cudart.cudaGetErrorString(first_error));
}

static gradsync_status gpu_open(gradsync_stream *opened) {
    GS_TRY(bind_cudart());
    note(cudart.cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
         "cudaStreamCreateWithFlags");
    note(cudart.cudaMallocHost(&window, CLI_VIEW_BYTES), "cudaMallocHost");
    *opened = stream;
    return status();
}

static void gpu_close(void) {
    if (stream)
        cudart.cudaStreamDestroy(stream);
    if (window)
        cudart.cudaFreeHost(window);
}

static gradsync_status gpu_allocate(size_t size, char **data) {
    void *allocated = NULL;
    cudaError_t error = cudart.cudaMalloc(&allocated, size ? size : 1);
    *data = allocated;
    if (error == cudaErrorMemoryAllocation)
        return gs_error(GRADSYNC_ERR_MEMORY, "the GPU has no room for %.1f GiB of buffers",
                        (double)size / 0x1p30);
    note(error, "cudaMalloc");
    return status();
}

static void gpu_release(char *data) {
    cudart.cudaFree(data);
}

static gradsync_status gpu_synchronize(void) {
    note(cudart.cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    return status();
}

static void transfer(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (size > 0)
        note(cudart.cudaMemcpyAsync(to, from, size, kind, stream), "cudaMemcpyAsync");
}

static void gpu_upload(void *to, const void *host, size_t size) {
    transfer(to, host, size, cudaMemcpyHostToDevice);
    gpu_synchronize();
}

static void gpu_copy(void *to, const void *from, size_t size) {
    transfer(to, from, size, cudaMemcpyDeviceToDevice);
}

static void gpu_clear(void *data, size_t size) {
    note(cudart.cudaMemsetAsync(data, 0, size, stream), "cudaMemsetAsync");
}

static const void *gpu_view(const void *data, size_t size) {
    transfer(window, data, size, cudaMemcpyDeviceToHost);
    gpu_synchronize();
    return window;
}

const cli_memory *cli_gpu_memory(void) {
    static const cli_memory memory = {.name = "CUDA",
                                      .copy_bytes = 4 << 20,
                                      .open = gpu_open,
                                      .close = gpu_close,
                                      .allocate = gpu_allocate,
                                      .release = gpu_release,
                                      .upload = gpu_upload,
                                      .copy = gpu_copy,
                                      .clear = gpu_clear,
                                      .view = gpu_view,
                                      .synchronize = gpu_synchronize};
    return &memory;
}
