/* Kernels and host functions [CUDA Runtime API, Execution Control]. */
#include "cudart/hidden.h"
#include "cudart/runtime.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_PARAMETER_BYTES = 32764,
    MAX_SHARED_BYTES = 48 << 10,
    MAX_OPT_IN_SHARED_BYTES = 64 << 10,
    MAX_THREADS = 1024,
    MAX_NESTED_LAUNCHES = 8
};

/* Modules and kernels are never freed: launches may outlive exit(), and names are in reports. */
typedef struct module {
    const void *wrapper;
    ptx_module *code;
} module;

typedef struct kernel {
    const void *stub; /* NULL once its module is unloaded */
    module *owner;
    char *name;
    const ptx_kernel *code;
    int shared_limit[SIM_MAX_DEVICES]; /* the most dynamic shared memory that a launch may ask */
    bool loaded[SIM_MAX_DEVICES], launched;
} kernel;

typedef struct configuration {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} configuration;

typedef struct kernel_work {
    sim_work work;
    ptx_launch launch;
    alignas(16) unsigned char parameters[];
} kernel_work;

typedef struct host_work {
    sim_work work;
    cudaHostFn_t function;
    void *argument;
} host_work;

static SIM_LIST(module *) modules;
static SIM_LIST(kernel *) kernels;
static _Thread_local configuration pushed[MAX_NESTED_LAUNCHES];
static _Thread_local size_t pushed_count;

/* Registration runs before main. It avoids sim_enter, since tests fork and set variables later. */
void **__cudaRegisterFatBinary(void *wrapper) {
    module *added = sim_allocate(sizeof *added);
    added->wrapper = wrapper;
    sim_lock();
    SIM_APPEND(modules, added);
    sim_unlock();
    return (void **)added;
}

void __cudaRegisterFatBinaryEnd(void **handle) {
    (void)handle;
}

char __cudaInitModule(void **handle) {
    return (char)(handle != NULL);
}

void __cudaUnregisterFatBinary(void **handle) {
    sim_lock();
    for (size_t i = 0; i < kernels.count; i++)
        if (kernels.items[i]->owner == (module *)handle)
            kernels.items[i]->stub = NULL;
    sim_unlock();
}

void __cudaRegisterFunction(void **handle, const char *stub, char *function, const char *name,
                            int thread_limit, uint3 *thread, uint3 *block, dim3 *block_size,
                            dim3 *grid_size, int *warp_size) {
    (void)function, (void)thread_limit, (void)thread, (void)block;
    (void)block_size, (void)grid_size, (void)warp_size;
    kernel *added = sim_allocate(sizeof *added);
    added->stub = stub;
    for (int device = 0; device < SIM_MAX_DEVICES; device++)
        added->shared_limit[device] = MAX_SHARED_BYTES;
    added->owner = (module *)handle;
    size_t bytes = strlen(name) + 1;
    added->name = memcpy(sim_allocate(bytes), name, bytes);
    sim_lock();
    SIM_APPEND(kernels, added);
    sim_trace("kernel", name);
    sim_unlock();
}

/* Only a kernel could reach the variable, and the interpreter takes its own from the PTX. */
void __cudaRegisterVar(void **handle, char *variable, char *address, const char *name, int external,
                       size_t bytes, int constant, int global) {
    (void)handle, (void)variable, (void)address, (void)name;
    (void)external, (void)bytes, (void)constant, (void)global;
}

void sim_trace_early_kernels(void) {
    static bool traced;
    for (size_t i = 0; !traced && i < kernels.count; i++)
        sim_trace("kernel", kernels.items[i]->name);
    traced = true;
}

cudaError_t __cudaGetKernel(const void **kernel_handle, const void *stub) {
    *kernel_handle = stub;
    return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
    if (pushed_count == MAX_NESTED_LAUNCHES)
        sim_violation("launches are nested too deeply in each other's arguments");
    pushed[pushed_count++] = (configuration){grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       void *stream) {
    if (pushed_count == 0)
        return cudaErrorMissingConfiguration;
    const configuration *top = &pushed[--pushed_count];
    *grid = top->grid;
    *block = top->block;
    *shared_bytes = top->shared_bytes;
    *(cudaStream_t *)stream = top->stream;
    return cudaSuccess;
}

static void decode(kernel *found) {
    char error[PTX_ERROR_SIZE];
    if (!found->owner->code)
        found->owner->code = ptx_module_open(found->owner->wrapper, error);
    if (found->owner->code)
        found->code = ptx_find_kernel(found->owner->code, found->name, error);
    if (!found->code)
        sim_violation("cannot load %s: %s", found->name, error);
}

static kernel *find_kernel(const void *stub) {
    for (size_t i = 0; stub && i < kernels.count; i++)
        if (kernels.items[i]->stub == stub) {
            if (!kernels.items[i]->code && !sim_dry_operator)
                decode(kernels.items[i]);
            return kernels.items[i];
        }
    return NULL;
}

static cudaError_t preload(struct cudaFuncAttributes *attributes, const void *stub) {
    if (!attributes)
        return cudaErrorInvalidValue;
    kernel *found = find_kernel(stub);
    if (!found)
        return cudaErrorInvalidDeviceFunction;
    found->loaded[sim_current_device()] = true;
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = MAX_THREADS,
                                              .maxDynamicSharedSizeBytes =
                                                  found->shared_limit[sim_current_device()],
                                              .ptxVersion = 75,
                                              .binaryVersion = 75};
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func) {
    return SIM_CALL(preload(attr, func));
}

/* The carve-out is only a hint [CUDA Runtime API, cudaFuncSetAttribute]. */
static cudaError_t set_attribute(const void *stub, enum cudaFuncAttribute attribute, int value) {
    kernel *found = find_kernel(stub);
    if (!found)
        return cudaErrorInvalidDeviceFunction;
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout)
        return value >= -1 && value <= 100 ? cudaSuccess : cudaErrorInvalidValue;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        sim_violation("cudaFuncSetAttribute: attribute %d is not simulated", (int)attribute);
    if (value < 0 || value > MAX_OPT_IN_SHARED_BYTES)
        return cudaErrorInvalidValue;
    found->shared_limit[sim_current_device()] = value;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *func, enum cudaFuncAttribute attr, int value) {
    return SIM_CALL(set_attribute(func, attr, value));
}

/* A multiprocessor holds MAX_THREADS. Registers and shared memory set no limit here. */
static cudaError_t get_occupancy(int *blocks, const void *stub, int threads) {
    if (!find_kernel(stub))
        return cudaErrorInvalidDeviceFunction;
    if (!blocks || threads <= 0)
        return cudaErrorInvalidValue;
    *blocks = MAX_THREADS / threads;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *numBlocks, const void *func,
                                                                   int blockSize,
                                                                   size_t dynamicSMemSize,
                                                                   unsigned flags) {
    (void)dynamicSMemSize;
    return SIM_CALL(flags > cudaOccupancyDisableCachingOverride
                        ? cudaErrorInvalidValue
                        : get_occupancy(numBlocks, func, blockSize));
}

static bool find_memory(void *run, uint64_t address, ptx_region *region) {
    return sim_run_find(run, address, region);
}

static void note_access(void *run, uint64_t begin, uint64_t end, ptx_access access) {
    sim_run_note(run, begin, end, access);
}

static void run_kernel(const sim_work *work, sim_run *run) {
    ptx_launch launch = ((const kernel_work *)work)->launch;
    launch.seed = run->seed;
    ptx_counts counts = {0};
    char error[PTX_ERROR_SIZE];
    if (!ptx_run(&launch, &(ptx_memory){run, find_memory, note_access}, &counts, error))
        sim_violation("kernel %s: %s", work->name, error);
    sim_lock();
    sim_counts.kernel_bytes_read += counts.bytes_read;
    sim_counts.kernel_bytes_written += counts.bytes_written;
    sim_counts.kernel_bytes_coalesced_16 += counts.bytes_coalesced_16;
    sim_counts.kernel_local_bytes += counts.local_bytes;
    sim_counts.kernel_host_reads += counts.host_reads;
    sim_unlock();
}

/* [Programming Guide, Technical Specifications per Compute Capability] */
bool sim_launch_fits(dim3 grid, dim3 block) {
    return grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535 &&
           block.x - 1 < MAX_THREADS && block.y - 1 < MAX_THREADS && block.z - 1 < 64 &&
           block.x * block.y * block.z <= MAX_THREADS;
}

static sim_work *pack(const kernel *found, const configuration *shape, void **arguments) {
    kernel_work *packed = sim_allocate(sizeof *packed + ptx_parameter_bytes(found->code));
    packed->work = (sim_work){.name = found->name,
                              .run = run_kernel,
                              .counter = &sim_counts.kernel_launches,
                              .by_priority = sim_counts.kernel_launches_by_priority};
    packed->launch = (ptx_launch){.kernel = found->code,
                                  .grid = {shape->grid.x, shape->grid.y, shape->grid.z},
                                  .block = {shape->block.x, shape->block.y, shape->block.z},
                                  .dynamic_shared_bytes = shape->shared_bytes,
                                  .parameters = packed->parameters};
    ptx_pack_parameters(found->code, arguments, packed->parameters);
    return &packed->work;
}

static cudaError_t launch_kernel(const void *stub, const configuration *shape, void **arguments) {
    int device = sim_current_device();
    sim_stream *stream;
    cudaError_t error = sim_stream_use(shape->stream, device, &stream);
    if (error != cudaSuccess)
        return error;
    if (stream->device != device) /* [Programming Guide, Stream and Event Behavior] */
        return cudaErrorInvalidResourceHandle;
    kernel *found = find_kernel(stub);
    if (!found)
        return cudaErrorInvalidDeviceFunction;
    if (!sim_launch_fits(shape->grid, shape->block))
        return cudaErrorInvalidConfiguration;
    if (shape->shared_bytes > (size_t)found->shared_limit[device] ||
        (found->code && ptx_parameter_bytes(found->code) > MAX_PARAMETER_BYTES))
        return cudaErrorInvalidValue;
    if (!found->launched)
        sim_trace("launch", found->name);
    found->launched = true;
    if (!found->loaded[device]) {
        found->loaded[device] = true;
        sim_load_lazily(device);
    }
    if (sim_dry_operator)
        return sim_enqueue_dry(stream, &sim_counts.kernel_launches);
    sim_stream_make_room(stream);
    return sim_stream_enqueue(stream, pack(found, shape, arguments));
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
                             size_t sharedMem, cudaStream_t stream) {
    configuration shape = {gridDim, blockDim, sharedMem, stream};
    return SIM_CALL(launch_kernel(func, &shape, args));
}

static cudaError_t launch_configured(const cudaLaunchConfig_t *given, const void *stub,
                                     void **arguments) {
    if (!given)
        return cudaErrorInvalidValue;
    if (given->numAttrs > 0 && !sim_dry_operator)
        sim_violation("cudaLaunchKernelExC: attributes are not simulated");
    configuration shape = {given->gridDim, given->blockDim, given->dynamicSmemBytes, given->stream};
    return launch_kernel(stub, &shape, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args) {
    return SIM_CALL(launch_configured(config, func, args));
}

cudaError_t __cudaLaunchKernel(const void *kernel_handle, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(kernel_handle, grid, block, arguments, shared_bytes, stream);
}

static void run_host_function(const sim_work *work, sim_run *run) {
    (void)run;
    const host_work *call = (const host_work *)work;
    sim_in_host_function = true;
    call->function(call->argument);
    sim_in_host_function = false;
}

static cudaError_t launch_host_function(cudaStream_t handle, cudaHostFn_t function,
                                        void *argument) {
    sim_stream *stream;
    cudaError_t error = sim_stream_use(handle, sim_current_device(), &stream);
    if (error != cudaSuccess || !function)
        return error != cudaSuccess ? error : cudaErrorInvalidValue;
    host_work *call = sim_allocate(sizeof *call);
    *call = (host_work){
        {.name = "a host function", .run = run_host_function, .blocks = true}, function, argument};
    return sim_stream_enqueue(stream, &call->work);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData) {
    return SIM_CALL(launch_host_function(stream, fn, userData));
}
