#include "base/dtype.h"

#include <stdio.h>
#include <string.h>

/* ---- Types and operators --------------------------------------------------------------------- */

static const struct {
    const char *name;
    size_t size;
} dtypes[GS_DTYPES] = {
    [GRADSYNC_F32] = {"F32", 4}, [GRADSYNC_F16] = {"F16", 2}, [GRADSYNC_BF16] = {"BF16", 2},
    [GRADSYNC_F64] = {"F64", 8}, [GRADSYNC_I32] = {"I32", 4}, [GRADSYNC_I64] = {"I64", 8},
    [GRADSYNC_U8] = {"U8", 1},
};

size_t gs_dtype_size(gradsync_dtype dtype) {
    return (unsigned)dtype < GS_DTYPES ? dtypes[dtype].size : 0;
}

const char *gs_dtype_name(gradsync_dtype dtype) {
    return (unsigned)dtype < GS_DTYPES ? dtypes[dtype].name : "unknown";
}

const char *gs_op_name(gradsync_op op) {
    static const char *const names[] = {"AVERAGE", "SUM", "MIN", "MAX"};
    return (unsigned)op <= GRADSYNC_MAX ? names[op] : "unknown";
}

/* ---- Shapes ---------------------------------------------------------------------------------- */

gs_shape gs_shape_of(const gradsync_tensor *tensor) {
    gs_shape shape = {1, {tensor->count}};
    if (tensor->shape) {
        shape.num_dimensions = tensor->num_dimensions;
        memcpy(shape.of, tensor->shape, shape.num_dimensions * sizeof *shape.of);
    }
    return shape;
}

size_t gs_shape_count(const gs_shape *shape) {
    size_t count = 1;
    for (size_t i = 0; i < shape->num_dimensions; i++)
        if (__builtin_mul_overflow(count, shape->of[i], &count))
            return SIZE_MAX;
    return count;
}

const char *gs_shape_text(const gs_shape *shape, char text[GS_SHAPE_TEXT_SIZE]) {
    size_t length = 0;
    text[length++] = '[';
    for (size_t i = 0; i < shape->num_dimensions; i++)
        length += (size_t)snprintf(text + length, GS_SHAPE_TEXT_SIZE - length, "%s%zu",
                                   i ? "," : "", shape->of[i]);
    memcpy(text + length, "]", sizeof "]");
    return text;
}
