#include "base/library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Lazy, as the loader is for a linked library. */
static const int open_flags = RTLD_LAZY | RTLD_GLOBAL;

bool gs_library_find_loaded(const gs_library *library, void **handle) {
    *handle = RTLD_DEFAULT;
    if (library->marker && dlsym(RTLD_DEFAULT, library->marker))
        return true;
    *handle = dlopen(library->soname, RTLD_LAZY | RTLD_NOLOAD);
    return *handle;
}

/* Searches a list of directories with colons between them, which may be NULL. */
static bool find_in(const char *directories, const gs_library *library, char path[PATH_MAX]) {
    while (directories && *directories) {
        int length = (int)strcspn(directories, ":");
        if (length > 0 &&
            snprintf(path, PATH_MAX, "%.*s/%s", length, directories, library->soname) < PATH_MAX &&
            access(path, F_OK) == 0)
            return true;
        directories += length + (directories[length] == ':');
    }
    return false;
}

/* python/gradsync/_nvidia.py sets the variable. Other builds ignore it, since a C program that
 * Python's `gradsync run` starts inherits it. */
static bool find_in_python(const gs_library *library, char path[PATH_MAX]) {
    return GRADSYNC_IN_PYTHON && find_in(secure_getenv("GRADSYNC_PYTHON_LIBRARIES"), library, path);
}

static bool find_by_users_choice(const gs_library *library, char path[PATH_MAX]) {
    return find_in(secure_getenv("LD_LIBRARY_PATH"), library, path);
}

int gs_library_preference(const gs_library *library) {
    void *handle;
    char path[PATH_MAX];
    return 4 * gs_library_find_loaded(library, &handle) + 2 * find_in_python(library, path) +
           find_by_users_choice(library, path);
}

static gradsync_status open_from_system(const gs_library *library, void **handle) {
    /* By its soname, the loader returns a loaded copy before it searches. */
    *handle = dlopen(library->soname, open_flags);
    if (*handle)
        return GRADSYNC_OK;
    char on_path[512], from_build[1024] = "", path[PATH_MAX];
    snprintf(on_path, sizeof on_path, "%s", dlerror());
    if (*library->build_directory) {
        snprintf(path, sizeof path, "%s/%s", library->build_directory, library->soname);
        *handle = dlopen(path, open_flags);
        if (*handle)
            return GRADSYNC_OK;
        snprintf(from_build, sizeof from_build, ", nor from %s, where the build found it (%s)",
                 library->build_directory, dlerror());
    }
    return gs_error(library->failure,
                    "%s could not be loaded from the loader's path (%s)%s; install %s, or add its "
                    "directory to LD_LIBRARY_PATH",
                    library->title, on_path, from_build, library->soname);
}

gradsync_status gs_library_open(const gs_library *library, void **handle) {
    bool is_loaded = gs_library_find_loaded(library, handle);
    if (is_loaded && *handle == RTLD_DEFAULT)
        return GRADSYNC_OK;
    char pythons[PATH_MAX], users[PATH_MAX];
    if (is_loaded || !find_in_python(library, pythons))
        return open_from_system(library, handle);
    /* A PyTorch that is imported later gets whichever copy is loaded, so the system's won't do. */
    const char *path = find_by_users_choice(library, users) ? users : pythons;
    *handle = dlopen(path, open_flags);
    if (*handle)
        return GRADSYNC_OK;
    return gs_error(library->failure, "%s could not be loaded from %s (%s)", library->title, path,
                    dlerror());
}

static gradsync_status refuse_lacking(const gs_library *library, void *handle, const char *name) {
    struct link_map *object;
    char path[PATH_MAX];
    const void *inside = library->marker ? dlsym(RTLD_DEFAULT, library->marker) : NULL;
    if (!inside && handle != RTLD_DEFAULT && dlinfo(handle, RTLD_DI_LINKMAP, &object) == 0)
        inside = object->l_ld;
    return gs_error(library->failure, "%s cannot be used: %s lacks %s, and may be too old",
                    library->title, gs_library_path(inside, path), name);
}

gradsync_status gs_library_bind(const gs_library *library, void *handle, const gs_symbol *symbols,
                                void *table) {
    for (const gs_symbol *symbol = symbols; symbol->name; symbol++) {
        /* The global scope lets a preloaded profiler wrap single functions. Without a marker, that
         * scope may hold another major version of the library. */
        void *address = dlsym(library->marker ? RTLD_DEFAULT : handle, symbol->name);
        if (!address)
            return refuse_lacking(library, handle, symbol->name);
        memcpy((char *)table + symbol->offset, &address, sizeof address);
    }
    return GRADSYNC_OK;
}

char *gs_library_path(const void *address, char path[PATH_MAX]) {
    Dl_info symbol;
    struct link_map *object;
    char loaded_as[PATH_MAX + NAME_MAX + 1] = "/proc/self/exe";
    bool found = dladdr1(address, &symbol, (void **)&object, RTLD_DL_LINKMAP);
    /* The object's name may be relative to a working directory that has changed. Its origin is
     * absolute. Only the program itself has no name. */
    const char *name = found ? strrchr(object->l_name, '/') : NULL;
    if (name && dlinfo(object, RTLD_DI_ORIGIN, loaded_as) == 0)
        strncat(loaded_as, name, NAME_MAX + 1);
    if (!found || !realpath(loaded_as, path))
        memcpy(path, "?", sizeof "?");
    return path;
}
