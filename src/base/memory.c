#include "base/memory.h"

#include "base/portable.h"
#include "base/text.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

bool gs_pages_resize(gs_pages *pages, size_t bytes) {
    char *data = NULL;
    if (bytes > 0 && pages->data)
        data = mremap(pages->data, pages->bytes, bytes, MREMAP_MAYMOVE);
    else if (bytes > 0)
        data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    else if (pages->data)
        munmap(pages->data, pages->bytes);
    if (data == MAP_FAILED)
        return false;
    if (data) {
        (void)madvise(data, bytes, MADV_HUGEPAGE);
        /* A child would otherwise keep the old content of every page that is written again. */
        (void)madvise(data, bytes, MADV_DONTFORK);
        for (size_t at = pages->bytes, page = (size_t)getpagesize(); at < bytes; at += page)
            ((volatile char *)data)[at] = 0;
    }
    *pages = (gs_pages){data, bytes};
    return true;
}

/* ---- What is left ---------------------------------------------------------------------------- */

/* Copies what follows `key` on the first line that has it. */
static bool find_line(const char *directory, const char *name, const char *key,
                      char rest[PATH_MAX]) {
    char line[PATH_MAX];
    const char *found = NULL;
    gs_format(line, sizeof line, "%s/%s", directory, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return false;
    while (!found && fgets(line, sizeof line, file))
        found = strstr(line, key);
    fclose(file);
    if (found)
        gs_format(rest, PATH_MAX, "%.*s", (int)strcspn(found + strlen(key), "\n"),
                  found + strlen(key));
    return found;
}

static uint64_t read_number(const char *directory, const char *name, const char *key,
                            uint64_t otherwise) {
    char text[PATH_MAX], *end;
    if (!find_line(directory, name, key, text))
        return otherwise;
    uint64_t number = strtoull(text, &end, 10);
    return end == text ? otherwise : number;
}

typedef struct cgroup_version {
    const char *membership, *root, *limit;
    const char *anonymous, *shared; /* in memory.stat; the page cache can be dropped */
} cgroup_version;

/* In a container the root may be the process's own group, under which its path does not exist. */
static uint64_t left_in_cgroups(const cgroup_version *version) {
    char own[PATH_MAX], directory[2 * PATH_MAX];
    uint64_t left = UINT64_MAX;
    if (!find_line("/proc/self", "cgroup", version->membership, own))
        return left;
    gs_format(directory, sizeof directory, "%s%s", version->root, own);
    for (; strlen(directory) >= strlen(version->root); *strrchr(directory, '/') = '\0') {
        uint64_t limit = read_number(directory, version->limit, "", UINT64_MAX);
        uint64_t used = read_number(directory, "memory.stat", version->anonymous, 0) +
                        read_number(directory, "memory.stat", version->shared, 0);
        if (limit != UINT64_MAX)
            left = gs_min(left, limit - gs_min(used, limit));
    }
    return left;
}

uint64_t gs_available_memory(void) {
    static const cgroup_version versions[] = {
        {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ",
         "total_shmem "},
        {"0::", "/sys/fs/cgroup", "memory.max", "anon ", "shmem "}};
    uint64_t kib = read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX);
    return gs_min(kib == UINT64_MAX ? kib : kib << 10,
                  gs_min(left_in_cgroups(&versions[0]), left_in_cgroups(&versions[1])));
}
