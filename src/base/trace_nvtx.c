#include "base/trace.h"

#include <nvtx3/nvToolsExtCudaRt.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static nvtxDomainHandle_t domain;
static nvtxStringHandle_t names[GS_TRACE_LABELS];

static void create_domain(void) {
    static const char *const texts[GS_TRACE_LABELS] = {"step", "flatten", "reduce", "unflatten"};
    domain = nvtxDomainCreateA("gradsync");
    for (int range = 0; range < GS_TRACE_LABELS; range++)
        names[range] = nvtxDomainRegisterStringA(domain, texts[range]);
}

/* A range has one payload, so the index goes into its category. Names stay few, which lets
 * `nsys stats` sum them. */
static nvtxEventAttributes_t describe(gs_trace_label range, uint64_t index, uint64_t bytes) {
    pthread_once(&once, create_domain);
    return (nvtxEventAttributes_t){.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .category = (uint32_t)index,
                                   .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                                   .payload.ullValue = bytes,
                                   .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                   .message.registered = names[range]};
}

void gs_trace_push(gs_trace_label range, uint64_t index, uint64_t bytes) {
    nvtxEventAttributes_t attributes = describe(range, index, bytes);
    nvtxDomainRangePushEx(domain, &attributes);
}

void gs_trace_pop(void) {
    nvtxDomainRangePop(domain);
}

uint64_t gs_trace_start(gs_trace_label range, uint64_t index, uint64_t bytes) {
    nvtxEventAttributes_t attributes = describe(range, index, bytes);
    return nvtxDomainRangeStartEx(domain, &attributes);
}

void gs_trace_end(uint64_t started) {
    nvtxDomainRangeEnd(domain, started);
}

void gs_trace_name_thread(const char *name) {
    pthread_once(&once, create_domain);
    nvtxNameOsThreadA((uint32_t)syscall(SYS_gettid), name);
}

void gs_trace_name_stream(gradsync_stream stream, const char *name) {
    pthread_once(&once, create_domain);
    nvtxNameCudaStreamA(stream, name);
}
