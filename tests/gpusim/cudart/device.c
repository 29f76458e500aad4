/* Devices and what they say of themselves. */
#include "cudart/runtime.h"

#include <stdio.h>
#include <string.h>

static bool exists(int device) {
    return device >= 0 && device < sim_settings.devices;
}

static cudaError_t answer(int *result, int value) {
    if (!result)
        return cudaErrorInvalidValue;
    *result = value;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    return answer(driverVersion, CUDART_VERSION);
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    return answer(runtimeVersion, CUDART_VERSION);
}

cudaError_t cudaGetDeviceCount(int *count) {
    return SIM_CALL_WITH(SIM_DRIVER, answer(count, sim_settings.devices));
}

cudaError_t cudaGetDevice(int *device) {
    return SIM_CALL_WITH(SIM_DRIVER, answer(device, sim_current_device()));
}

/* Since CUDA 12 this creates the context [CUDA Runtime API, cudaSetDevice]. */
static cudaError_t set_device(int device) {
    if (!exists(device))
        return cudaErrorInvalidDevice;
    sim_make_current(device);
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    return SIM_CALL_WITH(SIM_DRIVER, set_device(device));
}

/* Programs reset the device as their last call, which is all that gpusim supports. */
static cudaError_t reset_device(void) {
    sim_device_synchronize(sim_current_device());
    sim_forbid_context(sim_current_device());
    return cudaSuccess;
}

cudaError_t cudaDeviceReset(void) {
    return SIM_CALL_WITH(SIM_DRIVER, reset_device());
}

/* No profiler is ever attached, and these calls then do nothing. Their header is a package of its
 * own, which a toolkit may lack. */
cudaError_t cudaProfilerStart(void);
cudaError_t cudaProfilerStart(void) {
    sim_call_begin(__func__, SIM_CONTEXT);
    return sim_call_end(cudaSuccess);
}

cudaError_t cudaProfilerStop(void);
cudaError_t cudaProfilerStop(void) {
    sim_call_begin(__func__, SIM_CONTEXT);
    return sim_call_end(cudaSuccess);
}

/* The architecture is that of the PTX which the interpreter runs. */
static cudaError_t get_properties(struct cudaDeviceProp *properties, int device) {
    if (!exists(device))
        return cudaErrorInvalidDevice;
    if (!properties)
        return cudaErrorInvalidValue;
    *properties = (struct cudaDeviceProp){.name = "gpusim",
                                          .major = sim_settings.compute_capability / 10,
                                          .minor = sim_settings.compute_capability % 10,
                                          .totalGlobalMem = SIM_DEVICE_BYTES,
                                          .sharedMemPerBlock = 48 << 10,
                                          .sharedMemPerBlockOptin = 64 << 10,
                                          .sharedMemPerMultiprocessor = 64 << 10,
                                          .regsPerBlock = 64 << 10,
                                          .regsPerMultiprocessor = 64 << 10,
                                          .maxBlocksPerMultiProcessor = 16,
                                          .warpSize = 32,
                                          .maxThreadsPerBlock = 1024,
                                          .maxThreadsPerMultiProcessor = 1024,
                                          .maxThreadsDim = {1024, 1024, 64},
                                          .maxGridSize = {INT32_MAX, 65535, 65535},
                                          .multiProcessorCount = sim_settings.multiprocessors,
                                          .l2CacheSize = 4 << 20,
                                          .concurrentKernels = 1,
                                          .canMapHostMemory = 1,
                                          .unifiedAddressing = 1,
                                          .streamPrioritiesSupported = 1,
                                          .pciBusID = sim_settings.physical[device]};
    memset(properties->uuid.bytes, sim_settings.physical[device], sizeof properties->uuid.bytes);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    return SIM_CALL_WITH(SIM_DRIVER, get_properties(prop, device));
}

static cudaError_t get_attribute(int *value, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp is;
    cudaError_t error = get_properties(&is, device);
    if (error != cudaSuccess)
        return error;
    const struct {
        enum cudaDeviceAttr attribute;
        int value;
    } known[] = {{cudaDevAttrComputeCapabilityMajor, is.major},
                 {cudaDevAttrComputeCapabilityMinor, is.minor},
                 {cudaDevAttrMaxSharedMemoryPerBlock, (int)is.sharedMemPerBlock},
                 {cudaDevAttrMaxSharedMemoryPerBlockOptin, (int)is.sharedMemPerBlockOptin},
                 {cudaDevAttrWarpSize, is.warpSize},
                 {cudaDevAttrMaxThreadsPerBlock, is.maxThreadsPerBlock},
                 {cudaDevAttrMaxThreadsPerMultiProcessor, is.maxThreadsPerMultiProcessor},
                 {cudaDevAttrMaxGridDimX, is.maxGridSize[0]},
                 {cudaDevAttrMultiProcessorCount, is.multiProcessorCount},
                 {cudaDevAttrL2CacheSize, is.l2CacheSize},
                 {cudaDevAttrCanMapHostMemory, is.canMapHostMemory},
                 {cudaDevAttrUnifiedAddressing, is.unifiedAddressing},
                 {cudaDevAttrStreamPrioritiesSupported, is.streamPrioritiesSupported},
                 {cudaDevAttrComputeMode, cudaComputeModeDefault},
                 {cudaDevAttrPciDomainId, is.pciDomainID},
                 {cudaDevAttrPciBusId, is.pciBusID},
                 {cudaDevAttrPciDeviceId, is.pciDeviceID}};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (known[i].attribute == attribute)
            return answer(value, known[i].value);
    sim_violation("cudaDeviceGetAttribute: attribute %d is not simulated", (int)attribute);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    return SIM_CALL_WITH(SIM_DRIVER, get_attribute(value, attr, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice) {
    return SIM_CALL_WITH(SIM_DRIVER, exists(device) && exists(peerDevice) ? answer(canAccessPeer, 0)
                                                                          : cudaErrorInvalidDevice);
}

static cudaError_t get_bus_id(char *text, int size, int device) {
    if (!exists(device))
        return cudaErrorInvalidDevice;
    if (!text || size <= 0)
        return cudaErrorInvalidValue;
    snprintf(text, (size_t)size, "0000:%02X:00.0", (unsigned)sim_settings.physical[device]);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device) {
    return SIM_CALL_WITH(SIM_DRIVER, get_bus_id(pciBusId, len, device));
}
