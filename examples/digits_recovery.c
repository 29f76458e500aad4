/* The digits trainer, written to outlive its ranks. `make demo-recovery` runs it while it kills
 * some, or by hand:
 *
 *     build/gradsync run -n 4 --min-ranks 2 --restarts 4 -- build/examples/digits_recovery
 */
#include "common.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct trainer {
    gradsync_group *group;
    gradsync_reducer *gradients;
    network net;
    int shuffled_for; /* an epoch, or -1 */
} trainer;

/* Real steps take far longer than this model's. The pause leaves time to kill a rank. */
static const useconds_t pause_us = 20000;

static int finished_steps(const trainer *job) {
    gradsync_state state = {.struct_size = sizeof state};
    check(gradsync_reducer_state(job->gradients, &state));
    return (int)state.current_step;
}

/* The position in the data follows from the reducer's counter, so only these need be named. */
static void recover(trainer *job) {
    gradsync_tensor state[2 * TENSORS];
    char names[TENSORS][64];
    for (int i = 0; i < TENSORS; i++) {
        const tensor *t = &job->net.tensors[i];
        snprintf(names[i], sizeof names[i], "%s.velocity", t->name);
        state[i] = (gradsync_tensor){.struct_size = sizeof *state,
                                     .name = t->name,
                                     .data = t->weights,
                                     .count = (size_t)t->count};
        state[TENSORS + i] = state[i];
        state[TENSORS + i].name = names[i];
        state[TENSORS + i].data = t->velocities;
    }
    gradsync_recovery recovery = {.struct_size = sizeof recovery};
    check(gradsync_group_recover(job->group, state, sizeof state / sizeof *state, NULL, &recovery));
    int rank = gradsync_rank(job->group), ranks = gradsync_num_workers(job->group);
    network_set_part(&job->net, rank, ranks);
    printf("process %d is rank %d of %d at step %d (%d lost, %d joined)\n", getpid(), rank, ranks,
           finished_steps(job), recovery.lost, recovery.joined);
}

static gradsync_status train_step(trainer *job, int step) {
    network *net = &job->net;
    int epoch = step / STEPS_PER_EPOCH;
    if (job->shuffled_for != epoch) {
        /* Each epoch has a seed of its own, so that a newcomer shuffles as the others did. */
        net->random = (uint64_t)epoch + 1;
        network_shuffle(net);
        job->shuffled_for = epoch;
    }
    network_forward(net, step % STEPS_PER_EPOCH);
    for (int layer = LAYERS - 1; layer >= 0; layer--)
        network_backward(net, layer);
    gradsync_result result = {.struct_size = sizeof result};
    gradsync_status status = gradsync_reducer_finish(job->gradients, NULL);
    if (status == GRADSYNC_OK)
        status = gradsync_reducer_result(job->gradients, &result);
    if (status != GRADSYNC_OK)
        return status;
    network_update(net, learning_rate(epoch, EPOCHS));
    if ((step + 1) % STEPS_PER_EPOCH == 0 && gradsync_rank(job->group) == 0)
        printf("epoch %2d/%d on %d ranks\n", epoch + 1, EPOCHS, gradsync_num_workers(job->group));
    usleep(pause_us);
    return GRADSYNC_OK;
}

int main(int argc, char **argv) {
    if (argc > 2 || (argc == 2 && strcmp(argv[1], "--host") != 0))
        fail("usage", "digits_recovery [--host]");
    trainer job = {.group = join_job(argc == 2), .shuffled_for = -1};
    job.net = create_network(job.group, 1);
    check(gradsync_reducer_create(job.group, NULL, &job.gradients));
    for (const tensor *t = job.net.tensors; t < job.net.tensors + TENSORS; t++)
        check(gradsync_reducer_add(job.gradients, t->name, t->gradients, t->count, GRADSYNC_F32));
    check(gradsync_reducer_commit(job.gradients));

    recover(&job);
    for (int step; (step = finished_steps(&job)) < EPOCHS * STEPS_PER_EPOCH;) {
        gradsync_status status = train_step(&job, step);
        if (gradsync_is_failure(status))
            recover(&job);
        else
            check(status);
    }
    report_accuracy(job.group, &job.net);

    gradsync_reducer_destroy(job.gradients);
    network_destroy(&job.net);
    gradsync_group_destroy(job.group);
    return 0;
}
