/* Keeps NCCL's listeners off the network when a job has one machine.
 *
 * By default NCCL takes any interface before loopback. It reads NCCL_SOCKET_IFNAME once in a
 * process, for its first id or communicator, and a communicator's config has no field for it
 * [bootstrap.cc: bootstrapNetInit; misc/socket.cc: ncclFindInterfaces]. So the first group that
 * uses NCCL decides for the whole job. */
#include "base/log.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "core/group/group.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define VARIABLE "NCCL_SOCKET_IFNAME"

static bool file_chooses_interface(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char line[4096];
    bool chooses = false;
    while (!chooses && fgets(line, sizeof line, file))
        chooses = strncmp(line, VARIABLE "=", strlen(VARIABLE "=")) == 0;
    fclose(file);
    return chooses;
}

/* The environment would override the files that NCCL reads [misc/param.cc: initEnvFunc]. */
static bool user_chooses_interface(void) {
    char home[PATH_MAX], path[PATH_MAX + sizeof "/.nccl.conf"];
    if (!gs_read_variable("NCCL_CONF_FILE", path, sizeof path) &&
        gs_read_variable("HOME", home, sizeof home))
        snprintf(path, sizeof path, "%s/.nccl.conf", home);
    return gs_variable_is_set(VARIABLE) || gs_variable_is_set("NCCL_COMM_ID") ||
           file_chooses_interface(path) || file_chooses_interface("/etc/nccl.conf");
}

/* setenv() may free the list while another thread's getenv() reads it. This leaves the old list as
 * it is. The new one lasts as long as the process, so it stays out of the heap. */
static gradsync_status set_loopback(void) {
    static char entry[] = VARIABLE "=lo";
    size_t count = 0, kept = 0;
    char **old = environ;
    while (old && old[count])
        count++;
    char **list = mmap(NULL, (count + 2) * sizeof *list, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (list == MAP_FAILED)
        return gs_out_of_memory("the environment");
    for (size_t i = 0; i < count; i++)
        if (strncmp(old[i], entry, strlen(VARIABLE "=")) != 0)
            list[kept++] = old[i];
    list[kept] = entry;
    __atomic_store_n(&environ, list, __ATOMIC_RELEASE);
    return GRADSYNC_OK;
}

gradsync_status gs_nccl_choose_interface(const gs_rank_info *rank_info, bool may_recover) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_decided, is_loopback;
    gradsync_status status = GRADSYNC_OK;
    pthread_mutex_lock(&lock);
    if (!is_decided && rank_info->machines == 1 && !user_chooses_interface() &&
        gs_job_has_one_machine(may_recover ? 0 : rank_info->size)) {
        status = set_loopback();
        is_loopback = status == GRADSYNC_OK;
    }
    is_decided = status == GRADSYNC_OK;
    bool may_not_connect = is_loopback && rank_info->machines > 1;
    pthread_mutex_unlock(&lock);
    if (may_not_connect)
        gs_log(GS_LOG_WARN, gs_job_rank(rank_info, rank_info->rank),
               "this group spans machines, but an earlier one on one machine has kept NCCL on "
               "loopback; if NCCL cannot connect, set " VARIABLE " before the process starts");
    return status;
}
