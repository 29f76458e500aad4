/* The allocator is replaced in the library's table of imports, not by defining malloc here: that
 * leaves gpusim, NCCL and the C library alone, and works beside any sanitizer. */
#include "usage.h"

#include "rank.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static _Atomic uint64_t attempts, doomed_attempt;
static _Atomic int64_t live_blocks;
static bool (*_Atomic is_doomed)(void);

static bool may_allocate(void) {
    if (++attempts != doomed_attempt && !(is_doomed && is_doomed()))
        return true;
    errno = ENOMEM;
    return false;
}

static void *counted(void *block) {
    live_blocks += block != NULL;
    return block;
}

static void *watched_malloc(size_t size) {
    return may_allocate() ? counted(malloc(size)) : NULL;
}

static void *watched_calloc(size_t count, size_t size) {
    return may_allocate() ? counted(calloc(count, size)) : NULL;
}

static void *watched_realloc(void *block, size_t size) {
    if (!block)
        return watched_malloc(size);
    return may_allocate() ? realloc(block, size) : NULL;
}

static void *watched_reallocarray(void *block, size_t count, size_t size) {
    return watched_realloc(block, count * size);
}

static void *watched_aligned_alloc(size_t alignment, size_t size) {
    return may_allocate() ? counted(aligned_alloc(alignment, size)) : NULL;
}

static int watched_posix_memalign(void **block, size_t alignment, size_t size) {
    int error = may_allocate() ? posix_memalign(block, alignment, size) : ENOMEM;
    live_blocks += error == 0;
    return error;
}

static char *watched_strdup(const char *text) {
    return may_allocate() ? counted(strdup(text)) : NULL;
}

/* The stream's text becomes a block of the caller's. */
static FILE *watched_open_memstream(char **text, size_t *length) {
    return may_allocate() ? counted(open_memstream(text, length)) : NULL;
}

static void watched_free(void *block) {
    live_blocks -= block != NULL;
    free(block);
}

typedef void any_function(void);

typedef struct replacement {
    const char *name;
    any_function *function;
} replacement;

#define REPLACE(function) ((replacement){#function, (any_function *)watched_##function})

static uintptr_t dynamic_entry(const struct link_map *library, int tag) {
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    }
    return 0;
}

static void redirect_in_table(const struct link_map *library, int table_tag, int size_tag,
                              replacement wanted) {
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic_entry(library, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(library, DT_STRTAB);
    const Elf64_Rela *imports = (const Elf64_Rela *)dynamic_entry(library, table_tag);
    size_t count = imports ? dynamic_entry(library, size_tag) / sizeof *imports : 0;
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    CHECK(symbols && names);
    for (size_t i = 0; i < count; i++) {
        if (strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, wanted.name) != 0)
            continue;
        uintptr_t slot = library->l_addr + imports[i].r_offset;
        CHECK(mprotect((void *)(slot / page * page), page, PROT_READ | PROT_WRITE) == 0);
        *(any_function **)slot = wanted.function;
    }
}

static void redirect(replacement wanted) {
    Dl_info info;
    struct link_map *library = NULL;
    CHECK(dladdr1(gradsync_version(), &info, (void **)&library, RTLD_DL_LINKMAP));
    redirect_in_table(library, DT_JMPREL, DT_PLTRELSZ, wanted);
    redirect_in_table(library, DT_RELA, DT_RELASZ, wanted);
    /* The CUDA backend is a module beside the library, which a build without CUDA lacks. */
    char path[4096];
    CHECK(dlinfo(library, RTLD_DI_ORIGIN, path) == 0);
    strncat(path, "/libgradsync_cuda.so", sizeof path - strlen(path) - 1);
    void *module = dlopen(path, RTLD_NOW);
    CHECK(module || access(path, F_OK) != 0);
    if (module && dlinfo(module, RTLD_DI_LINKMAP, &library) == 0) {
        redirect_in_table(library, DT_JMPREL, DT_PLTRELSZ, wanted);
        redirect_in_table(library, DT_RELA, DT_RELASZ, wanted);
    }
}

void replace_import(const char *name, any_function *function) {
    redirect((replacement){name, function});
}

void watch_heap(void) {
    const replacement all[] = {
        REPLACE(malloc),       REPLACE(calloc),         REPLACE(realloc),
        REPLACE(reallocarray), REPLACE(aligned_alloc),  REPLACE(posix_memalign),
        REPLACE(strdup),       REPLACE(open_memstream), REPLACE(free)};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        redirect(all[i]);
}

static const char *hidden_word;

static void *watched_dlopen(const char *name, int flags) {
    return dlopen(name && strstr(name, hidden_word) ? "libnot-installed.so" : name, flags);
}

void hide_library(const char *word) {
    hidden_word = word;
    redirect(REPLACE(dlopen));
}

static int has_in_name(struct dl_phdr_info *library, size_t size, void *word) {
    (void)size;
    return strstr(library->dlpi_name, word) != NULL;
}

bool is_loaded(const char *word) {
    return dl_iterate_phdr(has_in_name, (void *)word);
}

void fail_heap_allocation(uint64_t number) {
    doomed_attempt = number;
}

void fail_heap_allocations_if(bool (*fails)(void)) {
    is_doomed = fails;
}

static gpusim_read_counts_function *find_gpusim(void) {
    return (gpusim_read_counts_function *)dlsym(RTLD_DEFAULT, "gpusim_read_counts");
}

bool on_gpusim(void) {
    return find_gpusim() != NULL;
}

usage available_usage(void) {
    usage now = {.heap_allocations = attempts, .live_heap_blocks = live_blocks};
    gpusim_read_counts_function *read_counts = find_gpusim();
    if (read_counts)
        read_counts(&now.gpu);
    return now;
}

bool gpu_is_counted(void) {
    bool counted = on_gpusim() && !in_hardware_subset();
    if (!counted && !on_host())
        skip_check("only gpusim counts a GPU's work");
    return counted;
}

usage usage_now(void) {
    gpu_is_counted();
    return available_usage();
}

usage usage_since(usage before) {
    usage now = usage_now();
    uint64_t totals[sizeof now / sizeof(uint64_t)], earlier[COUNT_OF(totals)];
    memcpy(totals, &now, sizeof now);
    memcpy(earlier, &before, sizeof before);
    for (size_t i = 0; i < COUNT_OF(totals); i++)
        totals[i] -= earlier[i];
    memcpy(&now, totals, sizeof now);
    return now;
}
