/* Element types, operators and shapes. */
#ifndef GRADSYNC_BASE_DTYPE_H
#define GRADSYNC_BASE_DTYPE_H

#include <gradsync/gradsync.h>

/* ---- Types and operators --------------------------------------------------------------------- */

enum {
    GS_FLOAT_DTYPES = GRADSYNC_F64 + 1,
    GS_DTYPES = GRADSYNC_U8 + 1
};

/* Returns 0 for a value that is no dtype. */
size_t gs_dtype_size(gradsync_dtype dtype);
/* These return "F32", "SUM" and so on, or "unknown" for a value that is out of range. */
const char *gs_dtype_name(gradsync_dtype dtype);
const char *gs_op_name(gradsync_op op);

static inline bool gs_dtype_is_float(gradsync_dtype dtype) {
    return (unsigned)dtype < GS_FLOAT_DTYPES;
}

/* Returns the type in which a floating-point type is accumulated. */
static inline gradsync_dtype gs_dtype_for_sums(gradsync_dtype dtype) {
    return dtype == GRADSYNC_F64 ? GRADSYNC_F64 : GRADSYNC_F32;
}

/* ---- Shapes ---------------------------------------------------------------------------------- */

enum {
    GS_MAX_DIMENSIONS = 32,
    GS_SHAPE_TEXT_SIZE = GS_MAX_DIMENSIONS * sizeof "18446744073709551615" + sizeof "[]"
};

typedef struct gs_shape {
    size_t num_dimensions; /* 0 for a scalar */
    size_t of[GS_MAX_DIMENSIONS];
} gs_shape;

/* A tensor without a shape is a vector. */
gs_shape gs_shape_of(const gradsync_tensor *tensor);
/* Returns the number of elements, or SIZE_MAX if a partial product overflows. */
size_t gs_shape_count(const gs_shape *shape);
/* Writes and returns a text such as "[3,4]". */
const char *gs_shape_text(const gs_shape *shape, char text[GS_SHAPE_TEXT_SIZE]);

#endif
