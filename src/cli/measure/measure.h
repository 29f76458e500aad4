/* Running, timing and checking work on every rank. */
#ifndef GRADSYNC_CLI_MEASURE_MEASURE_H
#define GRADSYNC_CLI_MEASURE_MEASURE_H

#include "base/dtype.h"
#include "cli/common/common.h"
#include "cli/layout/layout.h"

#include <gradsync/gradsync.h>

/* ---- Memory ---------------------------------------------------------------------------------- */

/* Host or device memory behind one table, so that measuring and checking are written once. */

enum {
    CLI_ALIGNMENT = 256,
    CLI_VIEW_BYTES = 8 << 20
};

/* Work is queued on the stream. An error is kept until synchronize() reports it. */
typedef struct cli_memory {
    const char *name;
    size_t copy_bytes; /* a good size for one copy; at most CLI_VIEW_BYTES */
    gradsync_status (*open)(gradsync_stream *stream);
    void (*close)(void);
    gradsync_status (*allocate)(size_t size, char **data);
    void (*release)(char *data);
    void (*upload)(void *to, const void *host, size_t size);
    void (*copy)(void *to, const void *from, size_t size);
    void (*clear)(void *data, size_t size);
    /* Waits for the stream, and returns up to CLI_VIEW_BYTES in host memory. They stay valid until
     * the next call. */
    const void *(*view)(const void *data, size_t size);
    gradsync_status (*synchronize)(void);
} cli_memory;

extern const cli_memory cli_host_memory;

/* ---- The GPU --------------------------------------------------------------------------------- */

/* The command's own use of CUDA. A build without CUDA has a version that finds no GPU. */

/* Texts, with "-" for what is not there. */
typedef struct cli_gpu_facts {
    char gpu[96], driver[32], nccl[16];
} cli_gpu_facts;

/* `device` may be -1, for the versions alone. A library that is not loaded has no version. */
void cli_gpu_describe(int device, cli_gpu_facts *facts);
/* Prints the file of each of NVIDIA's libraries that this process has loaded, one a line. */
void cli_gpu_print_libraries(void);
/* Whether CUDA memory is what a user here would expect: there is a GPU, or at least its driver. */
bool cli_gpu_expected(void);
/* On the current device; NULL in a build without CUDA. */
const cli_memory *cli_gpu_memory(void);

/* ---- This rank ------------------------------------------------------------------------------- */

/* This rank's part in a job that measures or checks: its group, memory and stream. */

typedef struct cli_member {
    gradsync_group *group;
    const cli_memory *memory;
    gradsync_stream stream;
    int rank, ranks;
    uint64_t (*read_count)(const char *name); /* gpusim_read_count(), or NULL outside gpusim */
} cli_member;

enum {
    CLI_MEMORY_AUTO = -1 /* CUDA if cli_gpu_expected(), else host */
};

/* Returns the --memory option, which stores a gradsync_memory in `memory`. */
cli_option cli_memory_option(int *memory);

/* Joins the job that the environment describes. The member must be closed even if this fails. */
gradsync_status cli_member_open(int memory, gradsync_group_config config, cli_member *member);
void cli_member_close(cli_member *member);

/* Waits for every rank's stream. */
gradsync_status cli_member_barrier(const cli_member *member);
gradsync_status cli_member_allocate(const cli_member *member, size_t size, char **data);

/* ---- Timing ---------------------------------------------------------------------------------- */

/* Times a piece of work on every rank at once. Under gpusim it also counts what the work did. */

typedef enum cli_count {
    CLI_LAUNCHES,
    CLI_NCCL_LAUNCHES,
    CLI_COPIES,
    CLI_ALLOCATIONS,
    CLI_NCCL_BYTES,
    CLI_KERNEL_BYTES,
    CLI_COALESCED_BYTES,
    CLI_COUNTS
} cli_count;

/* Times and counts are per repetition. Times are the slowest rank's, and counts this rank's. */
typedef struct cli_sample {
    double seconds;
    double host_seconds; /* until the calls had returned */
    double counts[CLI_COUNTS];
    double wrong; /* elements, on all ranks and in all repetitions */
} cli_sample;

typedef struct cli_task {
    gradsync_status (*run)(void *context, int repetition);
    gradsync_status (*count_wrong)(void *context, size_t *wrong); /* after the last repetition */
    void *context;
} cli_task;

/* Collective. */
gradsync_status cli_measure(const cli_member *member, const cli_task *task, int repetitions,
                            cli_sample *sample);

/* Returns the median, and leaves the values sorted. */
double cli_median(double *values, size_t count);

/* ---- Test values ----------------------------------------------------------------------------- */

/* Test values to reduce, and their expected results. The values are small whole numbers, so that
 * their sums are exact in every type, in any order and over any number of ranks. They repeat with a
 * prime period, so that writing and checking run at the speed of copying. */

enum {
    CLI_PERIOD = 8191,
    CLI_ALL_RANKS = -1
};

typedef struct cli_values {
    int rank, ranks; /* one rank's values, or with CLI_ALL_RANKS their reduction by `op` */
    gradsync_op op;
    bool constant;    /* the same everywhere, which makes any matrix of them one of rank 1 */
    double factor;    /* 0 for none */
    double tolerance; /* relative, besides the type's own rounding */
} cli_values;

/* Returns element `index` of the endless sequence. */
double cli_value_at(const cli_values *values, size_t index);

typedef struct cli_pattern {
    const cli_memory *memory;
    gradsync_dtype dtype;
    double tolerance;
    double *exact; /* one period */
    char *encoded; /* two periods, on the host */
    char *source;  /* `run` elements plus one period, in `memory` */
    size_t run;    /* the elements in one copy: a whole number of periods */
} cli_pattern;

/* The pattern must be destroyed even if this fails. */
gradsync_status cli_pattern_create(const cli_memory *memory, gradsync_dtype dtype,
                                   const cli_values *values, cli_pattern *pattern);
void cli_pattern_destroy(cli_pattern *pattern);

/* These write or check `count` elements of the sequence, from element `first` on. */
void cli_pattern_write(const cli_pattern *pattern, size_t first, size_t count, char *data);
size_t cli_pattern_count_wrong(cli_pattern *pattern, size_t first, size_t count, const char *data);

/* ---- Workloads ------------------------------------------------------------------------------- */

/* A layout's gradients in this rank's memory, with known values. */

typedef struct cli_patterns {
    cli_pattern of[GS_FLOAT_DTYPES]; /* only for the types in the layout */
} cli_patterns;

typedef struct cli_workload {
    const cli_member *member;
    const cli_layout *layout;
    int backward_passes; /* how often the simulated backward pass writes each gradient */
    cli_values values;   /* this rank's */
    cli_patterns own;
    char *arena, **data; /* data is by tensor id */
    char *flat[2];       /* each as large as the arena, once cli_workload_need_flat() has run */
    size_t arena_bytes;
    bool is_allocated;              /* the arena is from gradsync_allocate() */
    struct cli_workload *allocated; /* see cli_workload_need_allocated() */
} cli_workload;

/* The workload must be destroyed even if this fails. */
gradsync_status cli_workload_create(const cli_member *member, const cli_layout *layout,
                                    bool constant_values, cli_workload *work);
void cli_workload_destroy(cli_workload *work);
gradsync_status cli_workload_need_flat(cli_workload *work, int which);
/* Collective. Makes work->allocated: the same gradients, in memory from gradsync_allocate(). On
 * GPUs the group's later reducers then have registered staging, whatever their tensors. */
gradsync_status cli_workload_need_allocated(cli_workload *work);

size_t cli_workload_bytes(const cli_workload *work, size_t id);
/* Writes this rank's gradient of one tensor, or of all. */
void cli_workload_write(const cli_workload *work, size_t id);

gradsync_status cli_patterns_create(const cli_workload *work, const cli_values *values,
                                    cli_patterns *patterns);
void cli_patterns_destroy(cli_patterns *patterns);

/* ---- Cases ----------------------------------------------------------------------------------- */

/* A benchmark case: one method, such as a step or a copy, applied to a workload's gradients, with
 * the result that it must give. */

typedef struct cli_case cli_case;
typedef gradsync_status cli_action(cli_case *self);

/* What a method leaves in the tensors. */
typedef enum cli_outcome {
    CLI_AVERAGED,
    CLI_SUMMED,
    CLI_CLIPPED, /* averaged, then clipped to half its norm */
    CLI_HALVED,  /* half of this rank's own values */
    CLI_UNCHANGED
} cli_outcome;

typedef struct cli_method {
    const char *name; /* if it ends with '=', a size follows */
    const char *help;
    cli_outcome outcome;
    bool has_reducer;
    bool has_backward;          /* `run` includes the simulated backward pass */
    cli_action *prepare;        /* may adjust the config; these three may be NULL */
    cli_action *before, *after; /* not timed */
    cli_action *run;
} cli_method;

/* Before any method's name, this puts the gradients in memory from gradsync_allocate(). */
#define CLI_ALLOCATED "allocated-"

struct cli_case {
    const char *name;
    const cli_method *method;
    size_t size;       /* the SIZE in a name such as "bucket=SIZE" */
    bool is_allocated; /* the name starts with CLI_ALLOCATED */
    cli_workload *work;
    gradsync_reducer_config config;
    gradsync_reducer *reducer;
    cli_values result;
    cli_patterns expected;
};

/* Returns false if no method has that name. */
bool cli_case_find(const cli_method *methods, const char *name, cli_case *self);
/* Collective. The case must be destroyed even if this fails. */
gradsync_status cli_case_prepare(cli_case *self, cli_workload *work,
                                 const gradsync_reducer_config *config);
void cli_case_destroy(cli_case *self);

/* Collective. Starts from fresh gradients, and checks every element afterwards. Repetitions
 * run back to back, so they suit only cases that reproduce their own result. */
gradsync_status cli_case_measure(cli_case *self, int repetitions, cli_sample *sample);

/* ---- Methods --------------------------------------------------------------------------------- */

/* The cases that `gradsync bench` can run on a layout. */

/* The last entry has no name. */
extern const cli_method cli_methods[];

#endif
