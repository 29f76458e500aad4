/* The part of JSON that safetensors headers and indexes use. */
#include "safetensors/safetensors.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

bool gs_json_accept(gs_json *json, const char *token) {
    for (const char *end = json->at + strspn(json->at, " \t\r\n"); json->at < end; json->at++)
        json->line_breaks += *json->at == '\n';
    if (strncmp(json->at, token, strlen(token)) != 0)
        return false;
    json->at += strlen(token);
    return true;
}

bool gs_json_expected(const gs_json *json, const char *what) {
    if (json->line_breaks > 0)
        return gs_error(false, "expected %s in line %zu of its JSON", what, json->line_breaks + 1);
    return gs_error(false, "expected %s at byte %td of its JSON", what, json->at - json->start);
}

/* Returns 0 unless "\uXXXX" is next. */
static uint32_t read_code_unit(gs_json *json) {
    char digits[5] = "";
    if (strncmp(json->at, "\\u", 2) != 0 || strnlen(json->at, 6) < 6)
        return 0;
    memcpy(digits, json->at + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") < 4)
        return 0;
    json->at += 6;
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* Returns 0 for a malformed escape, half a surrogate pair, or NUL. */
static uint32_t read_escape(gs_json *json) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, json->at[1], sizeof letters - 1);
    if (letter) {
        json->at += 2;
        return (uint32_t)meanings[letter - letters];
    }
    uint32_t high = read_code_unit(json);
    if (high < 0xd800 || high >= 0xe000)
        return high;
    uint32_t low = read_code_unit(json);
    bool is_pair = high < 0xdc00 && low >= 0xdc00 && low < 0xe000;
    return is_pair ? 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00) : 0;
}

static char *put_utf8(char *to, uint32_t code) {
    static const unsigned char first_bits[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *to++ = (char)(first_bits[more] | code >> 6 * more);
    while (more-- > 0)
        *to++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return to;
}

bool gs_json_string(gs_json *json, const char **string) {
    if (!gs_json_accept(json, "\""))
        return gs_json_expected(json, "a string");
    char *to = json->at;
    *string = to;
    while (*json->at != '"') {
        uint32_t code = 0;
        size_t length = gs_utf8_decode(json->at, &code);
        if (length == 0)
            return gs_json_expected(json, "valid UTF-8");
        if (code < ' ')
            return gs_json_expected(json, "the end of the string");
        if (code != '\\')
            json->at += length;
        else if (!(code = read_escape(json)))
            return gs_json_expected(json, "the escape of a character other than NUL");
        to = put_utf8(to, code);
    }
    json->at++;
    *to = '\0';
    return true;
}

static bool read_number(gs_json *json, size_t *number) {
    gs_json_accept(json, "");
    size_t digits = strspn(json->at, "0123456789");
    if (digits == 0 || (digits > 1 && *json->at == '0'))
        return gs_json_expected(json, "a whole number");
    for (*number = 0; digits > 0; digits--, json->at++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *json->at - '0', number))
            return gs_json_expected(json, "a number below 2^64");
    return true;
}

bool gs_json_numbers(gs_json *json, size_t *numbers, size_t capacity, size_t *count) {
    *count = 0;
    if (!gs_json_accept(json, "["))
        return gs_json_expected(json, "'['");
    if (gs_json_accept(json, "]"))
        return true;
    do {
        if (*count == capacity)
            return gs_error(false, "a list has more than the limit of %zu numbers", capacity);
        if (!read_number(json, &numbers[(*count)++]))
            return false;
    } while (gs_json_accept(json, ","));
    return gs_json_accept(json, "]") || gs_json_expected(json, "',' or ']'");
}

bool gs_json_object(gs_json *json, bool (*read_value)(void *context, const char *key),
                    void *context) {
    if (!gs_json_accept(json, "{"))
        return gs_json_expected(json, "'{'");
    if (gs_json_accept(json, "}"))
        return true;
    do {
        const char *key = NULL;
        if (!gs_json_string(json, &key))
            return false;
        if (!gs_json_accept(json, ":"))
            return gs_json_expected(json, "':'");
        if (!read_value(context, key))
            return false;
    } while (gs_json_accept(json, ","));
    return gs_json_accept(json, "}") || gs_json_expected(json, "',' or '}'");
}

enum {
    MAX_DEPTH = 32
};

typedef struct skipper {
    gs_json *json;
    int depth;
} skipper;

/* The last three words are not JSON, but Python writes them. */
static bool skip_scalar(gs_json *json) {
    static const char *const words[] = {"null", "true", "false", "NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (gs_json_accept(json, words[i]))
            return true;
    if (*json->at == '"')
        return gs_json_string(json, &(const char *){NULL});
    if (strspn(json->at + (*json->at == '-'), "0123456789") == 0)
        return gs_json_expected(json, "a value");
    json->at += strspn(json->at, "0123456789+-.eE");
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it
static bool skip_value(void *context, const char *key) {
    const skipper *outer = context;
    gs_json *json = outer->json;
    skipper inner = {json, outer->depth + 1};
    if (inner.depth > MAX_DEPTH)
        return gs_error(false, "its values are nested more than %d deep", MAX_DEPTH);
    if (!gs_json_accept(json, "["))
        return *json->at == '{' ? gs_json_object(json, skip_value, &inner) : skip_scalar(json);
    if (gs_json_accept(json, "]"))
        return true;
    do {
        if (!skip_value(&inner, key))
            return false;
    } while (gs_json_accept(json, ","));
    return gs_json_accept(json, "]") || gs_json_expected(json, "',' or ']'");
}

bool gs_json_skip(gs_json *json) {
    return skip_value(&(skipper){json, 0}, NULL);
}

bool gs_json_end(gs_json *json, size_t length) {
    gs_json_accept(json, "");
    return json->at == json->start + length || gs_json_expected(json, "only white space");
}
