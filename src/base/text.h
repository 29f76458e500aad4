/* Text and numbers, as users and other ranks write them. */
#ifndef GRADSYNC_BASE_TEXT_H
#define GRADSYNC_BASE_TEXT_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Text ------------------------------------------------------------------------------------ */

/* Returns the length of the first character, or 0 if it is not valid UTF-8. */
size_t gs_utf8_decode(const char *text, uint32_t *code);

/* Replaces with '?' each byte that could steer a terminal or forge a log line: control characters,
 * direction overrides and whatever is not UTF-8. */
void gs_make_plain(char *text);

/* Copies an environment variable without the white space around it. Returns false if the variable
 * is unset or blank. */
bool gs_read_variable(const char *name, char *value, size_t capacity);

/* ---- Numbers --------------------------------------------------------------------------------- */

/* Parses and formats numbers, durations and booleans. Everything here behaves as in the C locale,
 * whatever locale the program has set, so that all ranks read and write the same text. The parsers
 * ignore letter case and white space around the value, and return false for anything else. */

#define GS_DURATION_EXAMPLES "30, 2.5s, 10m, 1h30m or inf"

/* These two are snprintf and vsnprintf with a decimal point. */
void gs_format(char *text, size_t capacity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void gs_vformat(char *text, size_t capacity, const char *format, va_list arguments)
    __attribute__((format(printf, 3, 0)));

/* Whether the text is one of the words in "a|b|c". `position`, unless NULL, receives which. */
bool gs_parse_word(const char *text, const char *words, int *position);
/* Accepts 1, true, yes and on, their opposites, and the initials of true, false, yes and no. */
bool gs_parse_boolean(const char *text, bool *value);
bool gs_parse_integer(const char *text, int min, int max, int *value);
/* Reads a finite number that is not negative from the start of the text. Returns what follows it
 * and any white space, or NULL. */
const char *gs_parse_leading_number(const char *text, double *value);
/* Accepts plain seconds, amounts with units as in "1h 30min", H:MM:SS, and "inf". "10:00" is
 * refused, because schedulers disagree on whether it means minutes or hours. */
bool gs_parse_duration(const char *text, double *seconds);

#endif
