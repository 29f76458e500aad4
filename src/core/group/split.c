/* gradsync_group_split(). The parent's control channel passes an id for each part, with which the
 * part's ranks then join like any other group's. */
#include "base/text.h"
#include "core/group/group.h"
#include "net/net.h"

#include <stdlib.h>

typedef struct split_request {
    int32_t color, key;
    int64_t rank;
    uint64_t machine;
} split_request;

typedef struct split {
    gradsync_group *parent;
    split_request own;
    split_request *requests; /* of all ranks, in the order of the parts and of their ranks */
    gradsync_id *ids;        /* by part; on rank 0 they are first gathered by rank */
    int parts;
    /* This rank's part, unless its size is 0. */
    int index, rank, size;
    const split_request *members;
} split;

static int by_color_key_and_rank(const void *left, const void *right) {
    const split_request *a = left, *b = right;
    if (a->color != b->color)
        return a->color < b->color ? -1 : 1;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (int)(a->rank - b->rank);
}

static bool starts_part(const split *s, int i) {
    return s->requests[i].color >= 0 &&
           (i == 0 || s->requests[i].color != s->requests[i - 1].color);
}

static gradsync_status find_parts(split *s) {
    gs_control *control = gs_control_of(s->parent);
    const gs_rank_info *all = gs_rank_info_of(s->parent);
    s->requests = calloc((size_t)all->size, sizeof *s->requests);
    if (!s->requests)
        return gs_out_of_memory("splitting the group");
    GS_TRY(gs_control_gather(control, &s->own, sizeof s->own, all->rank == 0 ? s->requests : NULL));
    GS_TRY(gs_control_broadcast(control, s->requests, (size_t)all->size * sizeof *s->requests));
    qsort(s->requests, (size_t)all->size, sizeof *s->requests, by_color_key_and_rank);
    for (int i = 0; i < all->size; i++) {
        s->parts += starts_part(s, i);
        if (s->own.color < 0 || s->requests[i].color != s->own.color)
            continue;
        if (s->size == 0)
            s->members = &s->requests[i];
        if (s->requests[i].rank == all->rank)
            s->rank = s->size;
        s->index = s->parts - 1;
        s->size++;
    }
    return GRADSYNC_OK;
}

static bool is_on_one_machine(const split *s) {
    for (int i = 0; i < s->size; i++)
        if (s->members[i].machine != s->own.machine)
            return false;
    return true;
}

static gradsync_status share_ids(split *s) {
    gs_control *control = gs_control_of(s->parent);
    const gs_rank_info *all = gs_rank_info_of(s->parent);
    gradsync_id own = {0};
    if (s->size > 0 && s->rank == 0)
        GS_TRY(gs_id_create(is_on_one_machine(s), &own));
    s->ids = calloc((size_t)s->parts + (all->rank == 0 ? (size_t)all->size : 1), sizeof *s->ids);
    if (!s->ids)
        return gs_out_of_memory("splitting the group");
    gradsync_id *by_rank = all->rank == 0 ? s->ids + s->parts : NULL;
    GS_TRY(gs_control_gather(control, &own, sizeof own, by_rank));
    for (int i = 0, part = 0; by_rank && i < all->size; i++)
        if (starts_part(s, i))
            s->ids[part++] = by_rank[s->requests[i].rank];
    return gs_control_broadcast(control, s->ids, (size_t)s->parts * sizeof *s->ids);
}

static bool must_stop_joining(void *group) {
    gs_control_abort_if_interrupted(gs_control_of(group));
    return gs_group_check(group) != GRADSYNC_OK;
}

static gradsync_status join_control(const split *s, const char *name, gs_control **control) {
    gs_control *parent = gs_control_of(s->parent);
    int *job_ranks = malloc((size_t)s->size * sizeof *job_ranks);
    if (!job_ranks)
        return gs_out_of_memory("splitting the group");
    for (int i = 0; i < s->size; i++)
        job_ranks[i] = gs_job_rank(gs_rank_info_of(s->parent), (int)s->members[i].rank);
    gs_interrupt interrupt = {must_stop_joining, s->parent, .reason = "the split has failed"};
    gs_rendezvous rendezvous;
    gradsync_status status =
        gs_rendezvous_from_id(&s->ids[s->index], s->rank, s->size, &rendezvous);
    rendezvous.job_ranks = job_ranks;
    if (s->size == 1)
        rendezvous.local_rank = 0;
    if (status == GRADSYNC_OK)
        status = gs_control_join(&rendezvous, gs_control_timeout(parent), &interrupt, control);
    if (status == GRADSYNC_OK) {
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): this takes over job_ranks
        gs_control_relate(*control, parent, name);
        return GRADSYNC_OK;
    }
    free(job_ranks);
    return gs_error(gs_is_failure(status) ? status : GRADSYNC_ERR_SYSTEM,
                    "cannot form group \"%s\": %s", name, gradsync_last_error());
}

static gradsync_status join_part(const split *s, const char *name, gradsync_group **part) {
    const gradsync_group *parent = s->parent;
    const gradsync_group_config *config = &parent->config;
    gs_settings settings = {.config = {.struct_size = sizeof *config,
                                       .memory = config->memory,
                                       .no_passthrough = config->no_passthrough,
                                       .timeout_s = gs_control_timeout(gs_control_of(parent)),
                                       .interrupted = config->interrupted,
                                       .interrupt_context = config->interrupt_context,
                                       .orders_launches = config->orders_launches},
                            .ops = gs_backend_of(parent)->ops,
                            .parent = gs_backend_of(parent),
                            .profile = parent->profile};
    gs_control *control;
    GS_TRY(join_control(s, name, &control));
    GS_TRY(gs_group_create(&settings, control, part));
    (*part)->splits = 1;
    gs_group_relate(s->parent, *part);
    gs_training_state_share(parent, *part);
    if (parent->training_state)
        gs_control_outlive_ranks(control, INFINITY);
    return parent->siblings ? gs_siblings_join(*part, &s->ids[s->index]) : GRADSYNC_OK;
}

static gradsync_status run_split(split *s, const char *name, gradsync_group **part) {
    gs_control *control = gs_control_of(s->parent);
    s->parent->splits++;
    GS_TRY(gs_control_found_family(control));
    GS_TRY(gs_operation_issue(s->parent, (gs_call){.kind = GS_CALL_SPLIT}, NULL));
    GS_TRY(gs_group_wait(s->parent));
    GS_TRY(find_parts(s));
    GS_TRY(share_ids(s));
    if (s->size > 0)
        GS_TRY(join_part(s, name, part));
    /* The barrier makes splitting fail on all ranks or on none. */
    return gs_control_barrier(control);
}

gradsync_status gradsync_group_split(gradsync_group *group, int color, int key, const char *name,
                                     gradsync_group **part) {
    if (!part)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "the pointer that receives the group is NULL");
    *part = NULL;
    GS_TRY(gs_group_check_between_steps(group, "group_split"));
    char by_color[32];
    gs_format(by_color, sizeof by_color, "color %d", color);
    split s = {.parent = group, .own = {color, key, gs_rank_info_of(group)->rank, gs_machine_id()}};
    gradsync_status status =
        gs_group_return(group, run_split(&s, name && *name ? name : by_color, part), GS_NO_STREAM);
    free(s.requests);
    free(s.ids);
    if (status == GRADSYNC_OK)
        return GRADSYNC_OK;
    gradsync_group_destroy(*part);
    *part = NULL;
    return gs_group_check(group);
}
