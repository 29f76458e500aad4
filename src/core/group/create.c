/* Making and destroying groups and their generations. */
#include "base/log.h"
#include "base/sized.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "core/group/group.h"
#include "net/net.h"

#include <stdlib.h>

/* ---- Settings -------------------------------------------------------------------------------- */

static const double default_timeout_s = 600;

static gradsync_status resolve_timeout(double *timeout_s) {
    char text[64];
    if (!(*timeout_s >= 0))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "timeout_s is %g; it must be positive, INFINITY, or 0 for the default",
                        *timeout_s);
    if (*timeout_s > 0)
        return GRADSYNC_OK;
    *timeout_s = default_timeout_s;
    if (!gs_read_variable("GRADSYNC_TIMEOUT", text, sizeof text))
        return GRADSYNC_OK;
    if (!gs_parse_duration(text, timeout_s) || *timeout_s == 0)
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "GRADSYNC_TIMEOUT is \"%s\"; use a time above 0, such as " GS_DURATION_EXAMPLES, text);
    return GRADSYNC_OK;
}

static gradsync_status read_profile_setting(bool *profile) {
    char text[64];
    *profile = false;
    if (gs_read_variable("GRADSYNC_PROFILE", text, sizeof text) && !gs_parse_boolean(text, profile))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "GRADSYNC_PROFILE is \"%s\"; use 1 or 0", text);
    return GRADSYNC_OK;
}

static gradsync_status resolve_min_workers(gs_settings *settings) {
    int *min_workers = &settings->config.min_workers;
    char text[64];
    if (*min_workers < 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "min_workers is %d; it must be positive, or 0 for the default",
                        *min_workers);
    settings->min_workers_is_default = *min_workers == 0;
    if (*min_workers == 0 && gs_read_variable("GRADSYNC_MIN_WORKERS", text, sizeof text) &&
        !gs_parse_integer(text, 0, GRADSYNC_MAX_RANKS, min_workers))
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "GRADSYNC_MIN_WORKERS is \"%s\"; use a number of ranks, or 0 for no recovery", text);
    return GRADSYNC_OK;
}

gradsync_status gs_settings_read(const gradsync_group_config *config, gradsync_group **group,
                                 gs_settings *settings) {
    if (!group)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "the pointer that receives the group is NULL");
    *group = NULL;
    *settings = (gs_settings){0};
    GS_TRY(gs_read_config("gradsync_group_config", config, &settings->config,
                          sizeof settings->config));
    if ((unsigned)settings->config.memory > GRADSYNC_MEMORY_HOST)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "memory is %d, which is no gradsync_memory",
                        (int)settings->config.memory);
    GS_TRY(resolve_timeout(&settings->config.timeout_s));
    GS_TRY(read_profile_setting(&settings->profile));
    GS_TRY(resolve_min_workers(settings));
    return gs_log_check_setting();
}

static gradsync_status find_backend(gs_settings *settings, int needed_devices) {
    const gs_cuda_module *cuda = NULL;
    if (settings->config.memory == GRADSYNC_MEMORY_CUDA) {
        GS_TRY(gs_cuda_module_load(&cuda));
        GS_TRY(cuda->probe(needed_devices));
    }
    settings->ops = cuda ? cuda->ops : &gs_host_backend;
    return GRADSYNC_OK;
}

int gradsync_device_count(void) {
    const gs_cuda_module *cuda;
    char earlier_error[GS_MESSAGE_SIZE];
    gs_save_error(earlier_error);
    if (gs_cuda_module_load(&cuda) == GRADSYNC_OK)
        return cuda->device_count();
    gs_set_error("%s", earlier_error);
    return 0;
}

gradsync_status gs_settings_probe(gs_settings *settings, int needed_devices) {
    settings->probed = find_backend(settings, needed_devices);
    if (settings->probed != GRADSYNC_OK)
        gs_save_error(settings->probe_message);
    return settings->probed;
}

static gradsync_status probe_result(const gs_settings *settings) {
    return settings->probed == GRADSYNC_OK
               ? GRADSYNC_OK
               : gs_error(settings->probed, "%s", settings->probe_message);
}

/* ---- Generations ----------------------------------------------------------------------------- */

static void describe_setting(const void *context, size_t index, char *text, size_t capacity) {
    const gs_settings *settings = context;
    const char *memory = settings->config.memory == GRADSYNC_MEMORY_HOST
                             ? "memory = GRADSYNC_MEMORY_HOST"
                             : "memory = GRADSYNC_MEMORY_CUDA";
    const char *profile = settings->profile ? "GRADSYNC_PROFILE = 1" : "GRADSYNC_PROFILE = 0";
    *stpncpy(text, index == 0 ? memory : profile, capacity - 1) = '\0';
}

static gradsync_status open_backend(const gs_settings *settings, gs_generation *generation) {
    const gs_rank_info *rank_info = &generation->rank_info;
    gs_backend_request request = {settings->ops,
                                  generation->control,
                                  generation->communicates,
                                  settings->config.min_workers > 0,
                                  -1,
                                  settings->parent,
                                  settings->parent ? settings->parent : settings->same_device_as,
                                  settings->config.orders_launches};
    GS_TRY(probe_result(settings));
    GS_TRY(gs_require_agreement(generation->control, "the group", 2, describe_setting, settings));
    if (settings->config.memory == GRADSYNC_MEMORY_HOST && rank_info->machines > 1)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "a group with GRADSYNC_MEMORY_HOST must be on one machine, and this one "
                        "spans %d",
                        rank_info->machines);
    if (settings->config.memory == GRADSYNC_MEMORY_CUDA && generation->communicates)
        GS_TRY(gs_nccl_choose_interface(rank_info, request.may_recover));
    bool by_rank = settings->choose_by_rank && (rank_info->size > 1 || rank_info->local_rank > 0);
    if (request.same_device_as)
        request.device = request.same_device_as->device;
    else
        GS_TRY(settings->ops->choose_device(by_rank ? rank_info->local_rank : -1, &request.device));
    return settings->ops->open(&request, &generation->backend);
}

static void close_parts(const gs_generation *generation) {
    if (generation->backend)
        generation->backend->ops->close(generation->backend);
    gs_control_destroy(generation->control);
}

gradsync_status gs_generation_open(const gs_settings *settings, gs_control *control,
                                   gs_interrupt *interrupt, gs_generation **generation) {
    gs_generation draft = {.control = control, .rank_info = *gs_control_rank_info(control)};
    draft.communicates = draft.rank_info.size > 1 || settings->config.no_passthrough;
    gs_control_set_interrupt(control, interrupt);
    gs_generation *opened = malloc(sizeof *opened);
    gradsync_status status =
        opened ? open_backend(settings, &draft) : gs_out_of_memory("the group");
    if (status != GRADSYNC_OK) {
        status = gs_control_propagate(control, status);
        char message[GS_MESSAGE_SIZE];
        gs_save_error(message);
        close_parts(&draft);
        free(opened);
        return gs_error(status, "%s", message);
    }
    gs_log(GS_LOG_INFO, gs_own_job_rank(control),
           "joined a group of %d on %d machine(s), with device %d", draft.rank_info.size,
           draft.rank_info.machines, draft.backend->device);
    gs_status_note_device(gs_control_status_page(control), draft.backend->device);
    *opened = draft;
    *generation = opened;
    return GRADSYNC_OK;
}

void gs_generation_close(gs_generation *generation) {
    close_parts(generation);
    free(generation);
}

/* ---- Creating and destroying ----------------------------------------------------------------- */

/* A rank without a device still joins, to tell the others why, but does not wait long for them. */
static const double no_device_timeout_s = 5;

gradsync_status gs_group_create(const gs_settings *settings, gs_control *control,
                                gradsync_group **group) {
    gradsync_group *created = calloc(1, sizeof *created);
    if (!created) {
        gradsync_status status = gs_control_propagate(control, gs_out_of_memory("the group"));
        gs_control_destroy(control);
        return status;
    }
    created->next_related = created;
    created->config = settings->config;
    created->interrupt = gs_interrupt_of(&settings->config);
    created->profile = settings->profile;
    gs_generation *generation = NULL;
    gradsync_status status =
        gs_generation_open(settings, control, &created->interrupt, &generation);
    created->generation = generation;
    if (status == GRADSYNC_OK)
        *group = created;
    else
        free(created);
    return status;
}

static gradsync_status join_members(const gs_settings *settings, const gs_rendezvous *rendezvous,
                                    gs_elastic **elastic, gradsync_group **group) {
    gs_interrupt interrupt = gs_interrupt_of(&settings->config);
    gs_control *control;
    double timeout_s = settings->config.timeout_s;
    if (settings->probed != GRADSYNC_OK)
        timeout_s = fmin(timeout_s, no_device_timeout_s);
    /* A single rank has nobody to outlive it, so it needs no part in recovery. */
    if (rendezvous->size == 1)
        GS_TRY(gs_control_join(&(gs_rendezvous){.size = 1}, timeout_s, NULL, &control));
    else if (settings->config.min_workers > 0)
        GS_TRY(gs_elastic_join(settings, rendezvous, gs_wait_start(timeout_s, &interrupt), elastic,
                               &control));
    else
        GS_TRY(gs_control_join(rendezvous, timeout_s, &interrupt, &control));
    return gs_group_create(settings, control, group);
}

/* A single rank cannot recover, but it too may replace one that had trained. */
static gradsync_status track_training_state(gradsync_group *group) {
    const gs_elastic *elastic = group->elastic;
    if (elastic && !elastic->place.is_member)
        return gs_training_state_create(group, GS_STATE_ELSEWHERE);
    bool is_restart = elastic ? elastic->place.is_restart : gs_is_restart();
    gs_founder_has_joined();
    return gs_training_state_create(group, is_restart ? GS_STATE_LOST : GS_STATE_OF_FOUNDER);
}

static gradsync_status join(gs_settings *settings, const gs_rendezvous *rendezvous,
                            gradsync_group **group) {
    if (rendezvous->size > 1 && settings->config.min_workers > rendezvous->size)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "%s is %d, but the group has only %d rank(s)",
                        settings->min_workers_is_default ? "GRADSYNC_MIN_WORKERS" : "min_workers",
                        settings->config.min_workers, rendezvous->size);
    if (!gs_is_failure(gs_settings_probe(settings, 1)))
        GS_TRY(settings->probed);
    gs_elastic *elastic = NULL;
    gradsync_status status = join_members(settings, rendezvous, &elastic, group);
    if (status != GRADSYNC_OK) {
        gs_elastic_leave(elastic);
        /* A rank without a device reports that, rather than what followed from it. */
        return settings->probed == GRADSYNC_OK || status == settings->probed
                   ? status
                   : probe_result(settings);
    }
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): joining has succeeded
    (*group)->elastic = elastic;
    if (elastic)
        elastic->group = *group;
    status = settings->config.min_workers > 0 ? track_training_state(*group) : GRADSYNC_OK;
    if (status != GRADSYNC_OK) {
        gradsync_group_destroy(*group);
        *group = NULL;
    }
    return status;
}

gradsync_status gradsync_group_from_env(const gradsync_group_config *config,
                                        gradsync_group **group) {
    gs_settings settings;
    gs_rendezvous rendezvous;
    GS_TRY(gs_settings_read(config, group, &settings));
    GS_TRY(gs_rendezvous_from_env(&rendezvous));
    settings.choose_by_rank = !settings.config.keep_device;
    return join(&settings, &rendezvous, group);
}

gradsync_status gradsync_id_create(gradsync_id *id) {
    if (!id)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "id is NULL");
    return gs_id_create(false, id);
}

gradsync_status gs_check_num_workers(int num_workers) {
    if (num_workers < 1 || num_workers > GRADSYNC_MAX_RANKS)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "num_workers is %d; it must be from 1 to %d",
                        num_workers, GRADSYNC_MAX_RANKS);
    return GRADSYNC_OK;
}

gradsync_status gradsync_group_from_id(const gradsync_id *id, int rank, int num_workers,
                                       const gradsync_group_config *config,
                                       gradsync_group **group) {
    gs_settings settings;
    gs_rendezvous rendezvous;
    GS_TRY(gs_settings_read(config, group, &settings));
    if (!id)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "id is NULL");
    GS_TRY(gs_check_num_workers(num_workers));
    if (rank < 0 || rank >= num_workers)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "rank is %d, but num_workers is %d", rank,
                        num_workers);
    /* Host memory cannot span machines, so nothing need listen on the network. */
    gradsync_id used = settings.config.memory == GRADSYNC_MEMORY_HOST ? gs_id_confine(id) : *id;
    /* The variable is for the whole job, of which this group may be a small part. */
    if (settings.min_workers_is_default && settings.config.min_workers > num_workers)
        settings.config.min_workers = num_workers;
    GS_TRY(gs_rendezvous_from_id(&used, rank, num_workers, &rendezvous));
    return join(&settings, &rendezvous, group);
}

gradsync_status gradsync_group_local(const gradsync_group_config *config, gradsync_group **group) {
    gs_settings settings;
    GS_TRY(gs_settings_read(config, group, &settings));
    GS_TRY(gs_settings_probe(&settings, 1));
    return join_members(&settings, &(gs_rendezvous){.size = 1}, NULL, group);
}

/* ---- Destroying ------------------------------------------------------------------------------ */

static void leave(gradsync_group *group) {
    if (group->snapshots)
        group->snapshots->close(group);
    gs_elastic_leave(group->elastic);
    group->elastic = NULL;
    gs_control_leave(gs_control_of(group));
    group->has_left = true;
}

void gradsync_group_leave(gradsync_group *group) {
    if (!group || gs_control_is_forked_copy(gs_control_of(group)))
        return;
    /* The other ranks may be waiting for the rest of its buckets. */
    if (group->open_operation && group->open_operation->exchanger && gs_communicates(group) &&
        gs_group_check(group) == GRADSYNC_OK)
        gs_group_abandon_step(group, "it left in the middle of a step");
    (void)gs_group_return(group, gs_group_wait(group), GS_NO_STREAM);
    leave(group);
}

void gradsync_group_destroy(gradsync_group *group) {
    if (!group || gs_control_is_forked_copy(gs_control_of(group)))
        return;
    while (group->reducers || group->model_reducers)
        group->reducer_calls->detach(group->reducers ? group->reducers : group->model_reducers);
    (void)gs_group_return(group, gs_group_wait(group), GS_NO_STREAM);
    gs_training_state_release(group);
    gs_allocations_free(group);
    gs_group_leave_relatives(group);
    leave(group);
    if (group->siblings) {
        gs_siblings_close(group);
        return;
    }
    gs_generation_close(group->generation);
    free(group);
}

/* ---- From a communicator --------------------------------------------------------------------- */

/* gradsync_group_from_nccl(): the program's communicator passes an id, and the ranks join by it. */

/* One all-reduce with MAX gives every rank rank 0's id, and the range of the machines' ids. */
typedef struct greeting {
    gradsync_id id;
    uint64_t machine, inverted_machine;
} greeting;

static gradsync_status pass_id(const gs_cuda_module *cuda, const gradsync_group_config *config,
                               struct ncclComm *comm, int rank, int size, gradsync_id *id) {
    uint64_t machine = gs_machine_id();
    greeting all = {.machine = machine, .inverted_machine = ~machine};
    if (rank == 0)
        GS_TRY(gs_id_create(size == 1, &all.id));
    gs_interrupt interrupt = gs_interrupt_of(config);
    if (size > 1)
        GS_TRY(cuda->max_over_nccl(comm, &all, sizeof all, rank,
                                   gs_wait_start(config->timeout_s, &interrupt)));
    /* On one machine nothing need listen on the network. */
    *id = all.machine == ~all.inverted_machine ? gs_id_confine(&all.id) : all.id;
    return GRADSYNC_OK;
}

gradsync_status gradsync_group_from_nccl(struct ncclComm *comm, const gradsync_group_config *config,
                                         gradsync_group **group) {
    gs_settings settings;
    GS_TRY(gs_settings_read(config, group, &settings));
    if (!comm)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "comm is NULL");
    /* The id passes through the GPU, whatever memory the group is for. */
    const gs_cuda_module *cuda;
    GS_TRY(gs_cuda_module_load(&cuda));
    GS_TRY(cuda->probe(1));
    int rank, size, device;
    gradsync_id id;
    GS_TRY(cuda->describe_nccl(comm, &rank, &size, &device));
    GS_TRY(gs_check_num_workers(size));
    GS_TRY(cuda->ops->choose_device(device, &device));
    GS_TRY(pass_id(cuda, &settings.config, comm, rank, size, &id));
    return gradsync_group_from_id(&id, rank, size, config, group);
}
