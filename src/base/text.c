#include "base/text.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Text ------------------------------------------------------------------------------------ */

size_t gs_utf8_decode(const char *text, uint32_t *code) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    size_t length = 2 + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = *code >= 0xd800 && *code < 0xe000;
    return *code >= smallest[length] && *code <= 0x10ffff && !surrogate ? length : 0;
}

static bool is_plain(uint32_t code) {
    bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return !control && !layout;
}

void gs_make_plain(char *text) {
    while (*text) {
        uint32_t code;
        size_t length = gs_utf8_decode(text, &code);
        if (length > 0 && is_plain(code))
            text += length;
        else
            *text++ = '?';
    }
}

bool gs_read_variable(const char *name, char *value, size_t capacity) {
    const char *text = getenv(name);
    if (!text)
        text = "";
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    snprintf(value, capacity, "%.*s", (int)length, text);
    return length > 0;
}

/* ---- Numbers --------------------------------------------------------------------------------- */

static const char white_space[] = " \t\n\v\f\r";

/* glibc and musl return a static object for "C", so this cannot fail and needs no freelocale(). */
static locale_t c_locale(void) {
    return newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

void gs_vformat(char *text, size_t capacity, const char *format, va_list arguments) {
    locale_t before = uselocale(c_locale());
    vsnprintf(text, capacity, format, arguments);
    uselocale(before);
}

void gs_format(char *text, size_t capacity, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(text, capacity, format, arguments);
    va_end(arguments);
}

static const char *skip_white_space(const char *text) {
    return text + strspn(text, white_space);
}

/* Returns the position among "a|b|c" of the text's first `length` characters, or -1. */
static int find_word(const char *text, size_t length, const char *words) {
    for (int position = 0; *words; position++) {
        size_t word_length = strcspn(words, "|");
        if (word_length == length && strncasecmp_l(text, words, length, c_locale()) == 0)
            return position;
        words += word_length + (words[word_length] == '|');
    }
    return -1;
}

bool gs_parse_word(const char *text, const char *words, int *position) {
    text = skip_white_space(text);
    size_t length = strlen(text);
    while (length > 0 && strchr(white_space, text[length - 1]))
        length--;
    int found = find_word(text, length, words);
    if (position && found >= 0)
        *position = found;
    return found >= 0;
}

bool gs_parse_boolean(const char *text, bool *value) {
    *value = gs_parse_word(text, "1|true|yes|on|t|y", NULL);
    return *value || gs_parse_word(text, "0|false|no|off|f|n", NULL);
}

bool gs_parse_integer(const char *text, int min, int max, int *value) {
    char *end;
    long long parsed = strtoll(text, &end, 10);
    if (end == text || *skip_white_space(end) || parsed < min || parsed > max)
        return false;
    *value = (int)parsed;
    return true;
}

const char *gs_parse_leading_number(const char *text, double *value) {
    char *end;
    *value = strtod_l(text, &end, c_locale());
    return end != text && isfinite(*value) && *value >= 0 ? skip_white_space(end) : NULL;
}

/* Parses "1h 30min". The units must come in decreasing order. */
static bool parse_units(const char *text, double *seconds) {
    static const struct {
        const char *names;
        double milliseconds;
    } units[] = {{"d|day|days", 86400e3},
                 {"h|hr|hrs|hour|hours", 3600e3},
                 {"m|min|mins|minute|minutes", 60e3},
                 {"s|sec|secs|second|seconds", 1e3},
                 {"ms|msec|millisecond|milliseconds", 1}};
    *seconds = 0;
    for (size_t i = 0; i < sizeof units / sizeof *units; i++) {
        double amount;
        const char *unit = gs_parse_leading_number(text, &amount);
        if (!unit)
            return false;
        size_t length = strcspn(unit, "0123456789 \t\n\v\f\r");
        if (find_word(unit, length, units[i].names) < 0)
            continue;
        *seconds += amount * units[i].milliseconds / 1e3;
        text = skip_white_space(unit + length);
        if (!*text)
            return true;
    }
    return false;
}

/* Parses "1:30:00". */
static bool parse_clock_time(const char *text, double *seconds) {
    *seconds = 0;
    for (int field = 0; field < 3; field++) {
        double amount;
        const char *rest = gs_parse_leading_number(text, &amount);
        if (!rest || *rest != (field < 2 ? ':' : '\0') || (field > 0 && amount >= 60))
            return false;
        *seconds = *seconds * 60 + amount;
        text = rest + 1;
    }
    return true;
}

bool gs_parse_duration(const char *text, double *seconds) {
    char *end;
    *seconds = strtod_l(text, &end, c_locale());
    if (end != text && !*skip_white_space(end))
        return *seconds >= 0;
    *seconds = INFINITY;
    return gs_parse_word(text, "infinite|unlimited|never", NULL) || parse_units(text, seconds) ||
           parse_clock_time(text, seconds);
}
