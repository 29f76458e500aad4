/* Slurm's host lists. */
#include "bootstrap/bootstrap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char digits[] = "0123456789", spaces[] = " \t\n\v\f\r";
static const char name_characters[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._";

static bool extend(char name[GS_HOST_SIZE], const char *text, size_t length) {
    size_t used = strlen(name);
    if (used + length >= GS_HOST_SIZE)
        return false;
    memcpy(name + used, text, length);
    name[used + length] = '\0';
    return true;
}

/* Reads "008-011,15]". The first number, as written, goes into the name. Returns the rest. */
static const char *read_ranges(const char *text, char name[GS_HOST_SIZE], bool *has_others) {
    if (!extend(name, text, strspn(text, digits)))
        return NULL;
    for (;;) {
        const char *low = text;
        size_t length = strspn(low, digits);
        text += length;
        if (length > 0 && *text == '-') {
            size_t high_length = strspn(++text, digits);
            *has_others |= high_length != length || strncmp(low, text, length) != 0;
            length = high_length;
            text += length;
        }
        if (length == 0 || (*text != ',' && *text != ']'))
            return NULL;
        if (*text++ == ']')
            return text;
        *has_others = true;
    }
}

/* Reads up to a comma outside brackets. Returns the rest. */
static const char *read_pattern(const char *text, char name[GS_HOST_SIZE], bool *has_others) {
    name[0] = '\0';
    while (text) {
        size_t length = strspn(text, name_characters);
        if (!extend(name, text, length))
            return NULL;
        text += length;
        if (*text != '[')
            return name[0] ? text : NULL;
        text = read_ranges(text + 1, name, has_others);
    }
    return NULL;
}

bool gs_hostlist_decode(const char *text, gs_hostlist *hosts) {
    hosts->has_others = false;
    text = read_pattern(text + strspn(text, spaces), hosts->first, &hosts->has_others);
    while (text && *text == ',') {
        char other[GS_HOST_SIZE];
        hosts->has_others = true;
        text = read_pattern(text + 1, other, &hosts->has_others);
    }
    return text && text[strspn(text, spaces)] == '\0';
}

/* A walk over the hosts of a well-formed list, which stops at the one that is wanted. */
typedef struct host_search {
    const char *wanted_name, *wanted_list; /* one of them is set */
    long *budget; /* the names that may yet be formed, since a range can be of any length */
    char name[GS_HOST_SIZE];
} host_search;

static bool search_list(const char *list, host_search *search);

/* Completes the name, of which `used` characters are written, in every way that `pattern` allows.
 * Each bracket adds a character, so a name's length bounds the recursion. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool search_pattern(const char *pattern, size_t used, host_search *search) {
    size_t length = strspn(pattern, name_characters);
    search->name[used] = '\0';
    if (--*search->budget < 0 || !extend(search->name, pattern, length))
        return false;
    used += length;
    pattern += length;
    if (*pattern != '[')
        return search->wanted_name
                   ? !strcmp(search->name, search->wanted_name)
                   : search_list(search->wanted_list, &(host_search){.wanted_name = search->name,
                                                                     .budget = search->budget});
    const char *rest = pattern + strcspn(pattern, "]") + 1;
    for (char *end; *pattern != ']'; pattern = end) {
        int width = (int)strspn(++pattern, digits);
        unsigned long low = strtoul(pattern, &end, 10);
        unsigned long high = *end == '-' ? strtoul(end + 1, &end, 10) : low;
        for (unsigned long number = low; number <= high && *search->budget > 0; number++) {
            size_t total = used + (size_t)snprintf(search->name + used, GS_HOST_SIZE - used,
                                                   "%0*lu", width, number);
            if (total >= GS_HOST_SIZE)
                return false;
            if (search_pattern(rest, total, search))
                return true;
        }
    }
    return false;
}

// NOLINTNEXTLINE(misc-no-recursion)
static bool search_list(const char *list, host_search *search) {
    for (list += strspn(list, spaces); !search_pattern(list, 0, search); list++) {
        char first[GS_HOST_SIZE];
        list = read_pattern(list, first, &(bool){false});
        if (!list || *list != ',')
            return false;
    }
    return true;
}

bool gs_hostlist_first_shared(const char *list, const char *other, char host[GS_HOST_SIZE]) {
    gs_hostlist checked;
    host_search search = {.wanted_list = other, .budget = &(long){10000000}};
    if (!gs_hostlist_decode(list, &checked) || !gs_hostlist_decode(other, &checked) ||
        !search_list(list, &search))
        return false;
    memcpy(host, search.name, GS_HOST_SIZE);
    return true;
}
