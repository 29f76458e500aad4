#include "base/text.h"

#include <criterion/criterion.h>
#include <math.h>

Test(numbers, durations_are_read_as_people_type_them) {
    static const struct {
        const char *text;
        double seconds;
    } cases[] = {{"30", 30},         {" 2.5\r", 2.5},   {"1e3", 1000},
                 {"+.5", 0.5},       {"0", 0},          {"30s", 30},
                 {"30 Seconds", 30}, {"250ms", 0.25},   {"10m", 600},
                 {"10 min", 600},    {"1.5H", 5400},    {"2d", 172800},
                 {"1h30m", 5400},    {"1m 30s", 90},    {"00:10:00", 600},
                 {"1:02:03", 3723},  {"inf", INFINITY}, {"Infinity", INFINITY},
                 {"never", INFINITY}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        double seconds = -1;
        cr_assert(gs_parse_duration(cases[i].text, &seconds), "%s", cases[i].text);
        cr_assert_eq(seconds, cases[i].seconds, "%s gave %g", cases[i].text, seconds);
    }
}

Test(numbers, ambiguous_or_wrong_durations_are_refused) {
    static const char *const texts[] = {
        "",     " ",      "s",         "-5",    "nan",  "1,500",   "1 500",   "10:00",
        "1h30", "1h-30m", "5 parsecs", "1.2.3", "1s1h", "1:99:00", "1:2:3:4", "30 1s"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        cr_assert_not(gs_parse_duration(texts[i], &(double){0}), "'%s'", texts[i]);
}

Test(numbers, booleans_have_their_usual_spellings) {
    static const char *const texts[][2] = {
        {"0", "1"}, {"false", "TRUE"}, {"No", "yes"}, {" off", "on\r"}, {"n", "Y"}};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        for (int wanted = 0; wanted < 2; wanted++) {
            bool value = !wanted;
            cr_assert(gs_parse_boolean(texts[i][wanted], &value) && value == wanted);
        }
    static const char *const others[] = {"", "2", "o", "yesterday", "on off"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        cr_assert_not(gs_parse_boolean(others[i], &(bool){0}), "'%s'", others[i]);
}

Test(numbers, integers_must_be_whole_and_in_range) {
    int value = 0;
    cr_assert(gs_parse_integer(" 08\r\n", 1, 8, &value) && value == 8);
    static const char *const others[] = {"", "0", "9", "-1", "1.5", "1 2", "4294967297", "x"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        cr_assert_not(gs_parse_integer(others[i], 1, 8, &value), "'%s'", others[i]);
}
