/* With GRADSYNC_PROFILE=1: where the time of a reducer's exchanges goes. */
#include "core/reducer/reducer.h"

#include "base/error.h"
#include "base/log.h"
#include "core/group/group.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    BAR_WIDTH = 40,
    MAX_ROWS = 32
};

gradsync_status gs_profile_restart(gs_profile *profile, size_t num_buckets, int ranks) {
    gs_profile_destroy(profile);
    *profile = (gs_profile){.num_buckets = num_buckets,
                            .ranks = ranks,
                            .buckets = calloc(2 * num_buckets + 1, sizeof(gs_bucket_times)),
                            .exposed = calloc(2 * (size_t)ranks, sizeof(double))};
    if (!profile->buckets || !profile->exposed)
        return gs_out_of_memory("the profile");
    profile->latest_buckets = profile->buckets + num_buckets;
    profile->latest_exposed = profile->exposed + ranks;
    return GRADSYNC_OK;
}

void gs_profile_destroy(gs_profile *profile) {
    free(profile->buckets);
    free(profile->exposed);
}

gradsync_status gs_profile_add_exchange(gs_profile *profile, gradsync_group *group,
                                        gs_exchanger *exchanger) {
    gs_timeline timeline = {.buckets = profile->latest_buckets};
    size_t ranks = (size_t)profile->ranks;
    GS_TRY(gs_group_wait(group));
    GS_TRY(gs_backend_of(group)->ops->timeline(exchanger, &timeline));
    memset(profile->latest_exposed, 0, ranks * sizeof(double));
    profile->latest_exposed[gs_rank_info_of(group)->rank] =
        timeline.complete - timeline.backward_ended;
    GS_TRY(gradsync_all_reduce_scalars(group, profile->latest_exposed, ranks, GRADSYNC_SUM));
    for (size_t rank = 0; rank < ranks; rank++)
        profile->exposed[rank] += profile->latest_exposed[rank];
    for (size_t index = 0; index < profile->num_buckets; index++) {
        profile->buckets[index].ready += timeline.buckets[index].ready;
        profile->buckets[index].sent += timeline.buckets[index].sent;
        profile->buckets[index].done += timeline.buckets[index].done;
    }
    profile->complete += timeline.complete;
    profile->backward_ended += timeline.backward_ended;
    profile->exchanges++;
    return GRADSYNC_OK;
}

void gs_profile_fill_stats(const gs_profile *profile, gradsync_stats *stats) {
    stats->last_rank = -1;
    if (profile->exchanges == 0)
        return;
    /* All ranks get the result together, so the one that waited least for it arrived last. That
     * needs no common clock. */
    int last = 0, first = 0;
    for (int rank = 0; rank < profile->ranks; rank++) {
        last = profile->exposed[rank] < profile->exposed[last] ? rank : last;
        first = profile->exposed[rank] > profile->exposed[first] ? rank : first;
    }
    double exchanges = (double)profile->exchanges;
    stats->profiled_exchanges = profile->exchanges;
    stats->exchange_s = profile->complete / exchanges;
    stats->exposed_s = (profile->complete - profile->backward_ended) / exchanges;
    stats->last_rank = last;
    stats->last_rank_s = (profile->exposed[first] - profile->exposed[last]) / exchanges;
}

void gs_profile_fill_bucket(const gs_profile *profile, size_t index, gradsync_bucket *bucket) {
    if (profile->exchanges == 0)
        return;
    bucket->ready_s = profile->buckets[index].ready / (double)profile->exchanges;
    bucket->sent_s = profile->buckets[index].sent / (double)profile->exchanges;
    bucket->done_s = profile->buckets[index].done / (double)profile->exchanges;
}

static void print_bucket(const gs_profile *profile, const gs_plan *plan, size_t index,
                         double total_s, gs_strbuf *out) {
    gradsync_bucket times = {0};
    char bar[BAR_WIDTH + 1] = {0};
    gs_profile_fill_bucket(profile, index, &times);
    for (int cell = 0; cell < BAR_WIDTH; cell++) {
        double begin = total_s * cell / BAR_WIDTH, end = total_s * (cell + 1) / BAR_WIDTH;
        bool inside = end >= times.ready_s && begin <= times.done_s;
        bar[cell] = (char)(!inside ? ' ' : end < times.sent_s ? '.' : '#');
    }
    gs_strbuf_add(out, "%8zu %8.2f %9.3f %9.3f %9.3f  |%s|\n", index,
                  (double)plan->buckets[index].bytes / (1 << 20), times.ready_s * 1e3,
                  times.sent_s * 1e3, times.done_s * 1e3, bar);
}

void gs_profile_print(const gs_profile *profile, const gs_plan *plan, uint64_t reducer,
                      const gs_rank_info *rank_info) {
    if (profile->exchanges == 0)
        return;
    gradsync_stats stats = {0};
    gs_profile_fill_stats(profile, &stats);
    gs_strbuf out = {0};
    gs_strbuf_add(&out,
                  "gradsync profile: reducer %" PRIu64 " on rank %d, mean of %" PRIu64
                  " exchanges\n"
                  "  bucket      MiB  ready ms   sent ms   done ms  (. queued, # under way)\n",
                  reducer, gs_job_rank(rank_info, 0), profile->exchanges);
    size_t stride = gs_divide_up(profile->num_buckets, MAX_ROWS);
    for (size_t index = 0; index < profile->num_buckets; index++)
        if (index % stride == 0 || index + 1 == profile->num_buckets)
            print_bucket(profile, plan, index, stats.exchange_s, &out);
    gs_strbuf_add(&out,
                  "  not hidden by backward: %.3f ms of %.3f ms\n"
                  "  last to arrive: rank %d, %.3f ms after the first\n",
                  stats.exposed_s * 1e3, stats.exchange_s * 1e3,
                  gs_job_rank(rank_info, stats.last_rank), stats.last_rank_s * 1e3);
    gs_write_standard_error(out.text);
}
