/* Shared libraries that are opened at first use. None is ever closed, since NVIDIA's keep threads
 * running and kernels registered with the driver. */
#ifndef GRADSYNC_BASE_LIBRARY_H
#define GRADSYNC_BASE_LIBRARY_H

#include "base/error.h"

#include <limits.h>

/* The argument is expanded first, since some of NVIDIA's names are macros for versioned symbols. */
#define GS_TEXT(name) GS_TEXT_AS_WRITTEN(name)
#define GS_TEXT_AS_WRITTEN(name) #name

/* A function table is a struct of GS_FUNCTION_POINTER members, with an array of GS_SYMBOL. */
#define GS_FUNCTION_POINTER(function) __typeof__(function) *(function);
#define GS_SYMBOL(table, function) {GS_TEXT(function), offsetof(table, function)},

typedef struct gs_symbol {
    const char *name; /* NULL ends an array */
    size_t offset;
} gs_symbol;

typedef struct gs_library {
    const char *title, *soname;
    const char *build_directory; /* where the build found the library, or empty */
    gradsync_status failure;     /* returned if the library cannot be used */
    /* Set for a library that a process may hold only once. Whatever defines this function counts as
     * the library, be it the program itself or a preloaded file of another name. */
    const char *marker;
} gs_library;

/* Prefers a copy that the process has loaded, then LD_LIBRARY_PATH, the Python environment, the
 * rest of the loader's path, and the build's directory. The library's symbols become global, as if
 * the program had been linked against it. */
gradsync_status gs_library_open(const gs_library *library, void **handle);
/* Of several major versions of a library, the one with the highest number suits this process best.
 * It is 0 if only the system's directories could hold that version. */
int gs_library_preference(const gs_library *library);
/* False if the process has not loaded the library. */
bool gs_library_find_loaded(const gs_library *library, void **handle);
gradsync_status gs_library_bind(const gs_library *library, void *handle, const gs_symbol *symbols,
                                void *table);

/* The file that holds `address`, with links resolved, or else "?". Returns `path`. */
char *gs_library_path(const void *address, char path[PATH_MAX]);

#endif
