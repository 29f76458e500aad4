/* Checks for code that runs in a rank, where Criterion's own would hang. A failed check says where
 * and why, and ends the rank's process. */
#ifndef RANKS_CHECK_H
#define RANKS_CHECK_H

#include <gradsync/gradsync.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define QUOTED(token) #token
#define EXPANDED(token) QUOTED(token)
#define HERE __FILE__ ":" EXPANDED(__LINE__)

#define CHECK(condition) ((condition) ? (void)0 : fail_at(HERE, "%s is false", #condition))
#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : fail_at(HERE, __VA_ARGS__))
/* These two fail on a NaN, even against another. */
#define CHECK_EQ(actual, expected) CHECK_NEAR(actual, expected, 0)
#define CHECK_NEAR(actual, expected, tolerance)                                                    \
    check_near(HERE, #actual, (double)(actual), (double)(expected), tolerance)
#define CHECK_AT_MOST(actual, limit) check_at_most(HERE, #actual, (double)(actual), (double)(limit))

/* The text holds every one of the words, in any letter case, and numbers whole. "a|b" takes either.
 */
#define CHECK_WORDS(text, ...) check_words(HERE, text, (const char *[]){__VA_ARGS__, NULL})
#define OK(call) check_status(HERE, #call, call, GRADSYNC_OK)
/* The call returns this status, and gradsync_last_error() holds the words. */
#define FAILS(call, status, ...)                                                                   \
    (check_status(HERE, #call, call, status), CHECK_WORDS(gradsync_last_error(), __VA_ARGS__))
#define BAD_ARGUMENT(call, ...) FAILS(call, GRADSYNC_ERR_ARGUMENT, __VA_ARGS__)
#define BAD_ORDER(call, ...) FAILS(call, GRADSYNC_ERR_ORDER, __VA_ARGS__)
#define UNSUPPORTED(call, ...) FAILS(call, GRADSYNC_ERR_UNSUPPORTED, __VA_ARGS__)
/* The same for any status by which a group fails. */
#define BREAKS(call, ...)                                                                          \
    (check_broken(HERE, #call, call), CHECK_WORDS(gradsync_last_error(), __VA_ARGS__))

/* Shown with any later failure: which turn of a loop this is. */
void describe_case(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fail_at(const char *where, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Equal infinities are near, and so are two NaNs. */
bool is_near(double actual, double expected, double tolerance);
void check_near(const char *where, const char *what, double actual, double expected,
                double tolerance);
void check_at_most(const char *where, const char *what, double actual, double limit);
void check_words(const char *where, const char *text, const char *const *words);
void check_status(const char *where, const char *call, gradsync_status actual,
                  gradsync_status expected);
void check_broken(const char *where, const char *call, gradsync_status actual);

#endif
