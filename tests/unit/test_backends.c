/* Core calls every entry of a backend's table without looking. */
#include "backend/backend.h"

#include <criterion/criterion.h>
#include <string.h>

static void expect_no_null(const gs_backend_ops *ops, const char *name) {
    void (*entry)(void);
    for (size_t at = offsetof(gs_backend_ops, choose_device); at < sizeof *ops;
         at += sizeof entry) {
        memcpy(&entry, (const char *)ops + at, sizeof entry);
        cr_expect(entry, "the %s backend's entry at byte %zu is NULL", name, at);
    }
}

Test(backends, have_no_null_entry) {
    const gs_cuda_module *cuda;
    expect_no_null(&gs_host_backend, "host");
    cr_expect(!gs_host_backend.has_streams);
    if (gs_cuda_module_load(&cuda) == GRADSYNC_ERR_UNSUPPORTED)
        return; /* this build has only the one backend */
    expect_no_null(cuda->ops, "CUDA");
    cr_expect(cuda->ops->has_streams);
}
