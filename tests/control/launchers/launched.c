/* A rank for the launchers to start. It checks every step's gradients.
 *
 * usage: launched host|cuda [forever | die-at-first | recover | id FILE RANK SIZE]
 * JOB is a number that the ranks of one job share. */
#include "bootstrap/bootstrap.h"
#include "cli/measure/measure.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ELEMENTS = 3000
};

typedef struct trainer {
    gradsync_group *group;
    gradsync_reducer *reducer;
    const cli_memory *memory;
    gradsync_stream stream;
    char *gradients;
} trainer;

static int number_in(const char *text) {
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static void check(gradsync_status status) {
    if (status == GRADSYNC_OK)
        return;
    printf("%s: %s\n", gradsync_status_name(status), gradsync_last_error());
    exit(EXIT_FAILURE);
}

/* The file is a named pipe. */
static void pass_id(const char *path, int rank, gradsync_id *id) {
    if (rank == 0)
        check(gradsync_id_create(id));
    FILE *file = fopen(path, rank == 0 ? "wb" : "rb");
    if (!file ||
        (rank == 0 ? fwrite(id, sizeof *id, 1, file) : fread(id, sizeof *id, 1, file)) != 1) {
        perror(path);
        exit(EXIT_FAILURE);
    }
    fclose(file);
}

static gradsync_group *join(int count, char **arguments) {
    gradsync_group_config config = {.struct_size = sizeof config};
    config.memory = strcmp(arguments[1], "host") ? GRADSYNC_MEMORY_CUDA : GRADSYNC_MEMORY_HOST;
    gradsync_group *group;
    if (count == 6) {
        gradsync_id id;
        int rank = number_in(arguments[4]);
        pass_id(arguments[3], rank, &id);
        check(gradsync_group_from_id(&id, rank, number_in(arguments[5]), &config, &group));
    } else {
        check(gradsync_group_from_env(&config, &group));
    }
    return group;
}

static trainer prepare(gradsync_group *group) {
    trainer run = {.group = group};
    run.memory = gradsync_device(group) < 0 ? &cli_host_memory : cli_gpu_memory();
    check(run.memory->open(&run.stream));
    check(run.memory->allocate(ELEMENTS * sizeof(float), &run.gradients));
    check(gradsync_reducer_create(group, NULL, &run.reducer));
    check(gradsync_reducer_add(run.reducer, "weight", run.gradients, ELEMENTS, GRADSYNC_F32));
    check(gradsync_reducer_commit(run.reducer));
    return run;
}

static void take_step(const trainer *run, int step) {
    static float values[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++)
        values[i] = (float)(step + i + 2 * gradsync_rank(run->group));
    run->memory->upload(run->gradients, values, sizeof values);
    check(gradsync_reducer_finish(run->reducer, run->stream));
    const float *means = run->memory->view(run->gradients, sizeof values);
    check(gradsync_reducer_result(run->reducer,
                                  &(gradsync_result){.struct_size = sizeof(gradsync_result)}));
    for (int i = 0; i < ELEMENTS; i++) {
        if (means[i] == (float)(step + i + gradsync_num_workers(run->group) - 1))
            continue;
        printf("step %d was reported good, but element %d is %g\n", step, i, means[i]);
        exit(EXIT_FAILURE);
    }
}

/* Rank 0 dies in step 3. The job then takes ten steps with FINAL_SIZE ranks. A replacement ends
 * well after the others, as one does that writes the results. */
static void outlive_rank_0(const trainer *run) {
    int32_t steps[2] = {0}; /* in all, and with the final size */
    gradsync_tensor state = {sizeof state, "steps", steps, 2, GRADSYNC_I32, .on_host = true};
    bool dies = !number_in(getenv("RANK")) && !getenv(GS_REPLACEMENT_VARIABLE);
    check(gradsync_group_recover(run->group, &state, 1, run->stream, NULL));
    while (steps[1] < 10) {
        if (dies && steps[0] == 3)
            raise(SIGKILL);
        if (gradsync_barrier(run->group) != GRADSYNC_OK) {
            check(gradsync_group_recover(run->group, &state, 1, run->stream, NULL));
            continue;
        }
        steps[1] +=
            ++steps[0] > 4 && gradsync_num_workers(run->group) == number_in(getenv("FINAL_SIZE"));
        usleep(10000);
    }
    sleep(getenv(GS_REPLACEMENT_VARIABLE) ? 5 : 0);
    printf("finished with %d\n", gradsync_num_workers(run->group));
}

int main(int count, char **arguments) {
    if (count < 2)
        return EXIT_FAILURE;
    const char *mode = count > 2 ? arguments[2] : "";
    setvbuf(stdout, NULL, _IOLBF, 0);
    gradsync_group *group = join(count, arguments);
    int rank = gradsync_rank(group);
    if (!strcmp(mode, "die-at-first") && rank == 1 &&
        !number_in(getenv("TORCHELASTIC_RESTART_COUNT")))
        raise(SIGKILL);
    trainer run = prepare(group);
    if (!strcmp(mode, "recover")) {
        outlive_rank_0(&run);
        return EXIT_SUCCESS;
    }
    take_step(&run, 1);
    double sums[] = {rank + 1, number_in(getenv("JOB"))};
    check(gradsync_all_reduce_scalars(group, sums, 2, GRADSYNC_SUM));
    printf("rank %d of %d, local %d, sums %g %g\n", rank, gradsync_num_workers(group),
           gradsync_local_rank(group), sums[0], sums[1]);
    for (int step = 2; !strcmp(mode, "forever"); step++) {
        take_step(&run, step);
        printf("step %d\n", step);
        usleep(10000);
    }
    gradsync_reducer_destroy(run.reducer);
    gradsync_group_destroy(group);
    run.memory->release(run.gradients);
    run.memory->close();
    return EXIT_SUCCESS;
}
