#include "public.h"

#include "net/net.h"

#include <stdlib.h>

uint16_t ports[2];

void choose_ports(void) {
    ports[0] = gs_free_port(true);
    ports[1] = gs_free_port(true);
    mock.addresses = "127.0.0.1";
}

bool uses_host_memory(void) {
    const char *memory = getenv("TEST_MEMORY");
    return !memory || !strcmp(memory, "host");
}

gradsync_group_config group_config(void) {
    return (gradsync_group_config){.struct_size = sizeof(gradsync_group_config),
                                   .memory = uses_host_memory() ? GRADSYNC_MEMORY_HOST
                                                                : GRADSYNC_MEMORY_CUDA,
                                   .timeout_s = the_job.timeout_s};
}

gradsync_status join(gradsync_group **group) {
    gradsync_group_config config = group_config();
    return gradsync_group_from_env(&config, group);
}

gradsync_status work_in(gradsync_group *group, int rank, int size, double mark) {
    REQUIRE(gradsync_rank(group) == rank && gradsync_num_workers(group) == size);
    double sum = mark;
    gradsync_status status = gradsync_all_reduce_scalars(group, &sum, 1, GRADSYNC_SUM);
    REQUIRE(status != GRADSYNC_OK || sum == mark * size);
    gradsync_group_destroy(group);
    return status;
}

gradsync_status take_part(int rank, int size, double mark) {
    gradsync_group *group;
    GS_TRY(join(&group));
    return work_in(group, rank, size, mark);
}

void set_by_hand(int rank, uint16_t port) {
    set_variables("RANK=%d WORLD_SIZE=2 LOCAL_RANK=%d MASTER_ADDR=127.0.0.1 MASTER_PORT=%d", rank,
                  rank, port);
}

gradsync_status join_across(int index, gs_control **unused) {
    (void)unused;
    mock.machine = index;
    set_by_hand(index, ports[0]);
    set_variables("MASTER_ADDR=head.test GRADSYNC_TOKEN=s3cret");
    return take_part(index, 2, 1);
}

void expect_meeting(void) {
    for (int index = 0; index < 2 && uses_host_memory(); index++)
        expect_failure(index, GRADSYNC_ERR_UNSUPPORTED, 10, "one machine|spans 2");
    if (!uses_host_memory())
        expect_success();
}
