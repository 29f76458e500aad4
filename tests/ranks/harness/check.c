#include "check.h"

#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Thread_local char current_case[512];

void describe_case(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current_case, sizeof current_case, format, arguments);
    va_end(arguments);
}

void fail_at(const char *where, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", where);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s%s\n", *current_case ? "\n  in: " : "", current_case);
    _exit(EXIT_FAILURE);
}

bool is_near(double actual, double expected, double tolerance) {
    return actual == expected || fabs(actual - expected) <= tolerance ||
           (isnan(actual) && isnan(expected));
}

void check_near(const char *where, const char *what, double actual, double expected,
                double tolerance) {
    if (isnan(actual) || !is_near(actual, expected, tolerance))
        fail_at(where, "%s is %.17g, not %.17g (within %g)", what, actual, expected, tolerance);
}

void check_at_most(const char *where, const char *what, double actual, double limit) {
    if (!(actual <= limit))
        fail_at(where, "%s is %.17g, above %.17g", what, actual, limit);
}

/* A number counts only whole, so that "rank 1" is not found in "rank 12". */
static bool holds(const char *text, const char *word) {
    size_t length = strlen(word);
    for (const char *at = text; (at = strcasestr(at, word)); at++) {
        bool digit_before = at > text && isdigit(at[-1]) && isdigit(at[0]);
        bool digit_after = length > 0 && isdigit(at[length - 1]) && isdigit(at[length]);
        if (!digit_before && !digit_after)
            return true;
    }
    return false;
}

static bool holds_any(const char *text, const char *choices) {
    char copy[256], *rest = copy;
    snprintf(copy, sizeof copy, "%s", choices);
    while (rest) {
        if (holds(text, strsep(&rest, "|")))
            return true;
    }
    return false;
}

void check_words(const char *where, const char *text, const char *const *words) {
    for (; *words; words++) {
        if (!holds_any(text, *words))
            fail_at(where, "\"%s\" is missing from: %s", *words, text);
    }
}

void check_status(const char *where, const char *call, gradsync_status actual,
                  gradsync_status expected) {
    if (actual != expected)
        fail_at(where, "%s gave %s, not %s: %s", call, gradsync_status_name(actual),
                gradsync_status_name(expected), actual ? gradsync_last_error() : "");
}

void check_broken(const char *where, const char *call, gradsync_status actual) {
    if (actual < GRADSYNC_ERR_MISMATCH)
        fail_at(where, "%s gave %s, not a failure of the group: %s", call,
                gradsync_status_name(actual), actual ? gradsync_last_error() : "");
}
