/* Reads the command line by a table of options, and prints the help from it. */
#include "cli/common/common.h"

#include "base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    HELP_COLUMN = 28
};

static const cli_option *next(const cli_syntax *syntax, const cli_option *option) {
    if (option[1].name)
        return option + 1;
    const cli_option *last_own = syntax->options;
    while (last_own[1].name)
        last_own++;
    return option == last_own ? syntax->shared_options : NULL;
}

static void print_option(const cli_option *option) {
    int width = option->letter ? printf("  -%c, ", option->letter) : printf("      ");
    width += printf("--%s", option->name);
    if (option->value)
        width += printf(" %s", option->value);
    if (width > HELP_COLUMN - 2) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - width, "", option->help);
}

static void print_help(const cli_syntax *syntax) {
    printf("Usage: %s [OPTIONS]%s%s\n\n%s\n\nOptions:\n", cli_command(),
           *syntax->operands ? " " : "", syntax->operands, syntax->about);
    for (const cli_option *option = syntax->options; option; option = next(syntax, option))
        print_option(option);
    print_option(&(cli_option){'h', "help", .help = "show this text"});
    printf("\nExamples:\n%s\n", syntax->examples);
}

bool cli_parse_bytes(const char *text, size_t *bytes) {
    static const char prefixes[] = "KMGT";
    if (gs_parse_word(text, "max", NULL)) {
        *bytes = SIZE_MAX;
        return true;
    }
    double value;
    const char *unit = gs_parse_leading_number(text, &value);
    if (!unit)
        return false;
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        value = ldexp(value, 10 * (int)(prefix - prefixes + 1));
        unit++;
    }
    if (!gs_parse_word(unit, prefix ? "|B|i|iB" : "|B", NULL) || value < 1 || value >= 0x1p62)
        return false;
    *bytes = (size_t)value;
    return prefix || value == floor(value);
}

/* Stores the option's value. If the text is invalid, returns false with the valid form in `wanted`.
 */
static bool store(const cli_option *option, const char *text, char *wanted, size_t capacity) {
    if (option->integer) {
        snprintf(wanted, capacity, "a whole number from %d to %d", option->min, option->max);
        return gs_parse_integer(text, option->min, option->max, option->integer);
    }
    if (option->choice) {
        snprintf(wanted, capacity, "one of %s", option->value);
        return gs_parse_word(text, option->value, option->choice);
    }
    if (option->bytes) {
        snprintf(wanted, capacity, "a size above zero, such as 4096, 64K or 25M");
        return cli_parse_bytes(text, option->bytes);
    }
    if (option->seconds) {
        snprintf(wanted, capacity, "a time such as " GS_DURATION_EXAMPLES);
        return gs_parse_duration(text, option->seconds);
    }
    snprintf(wanted, capacity, "a value");
    *option->text = text;
    return *text;
}

/* `attached` receives the value of "-n4" or "--ranks=4", or NULL. */
static const cli_option *find_option(const cli_syntax *syntax, const char *word,
                                     const char **attached) {
    bool is_long = word[1] == '-';
    size_t length = is_long ? strcspn(word, "=") : 2;
    *attached = word[length] ? word + length + is_long : NULL;
    for (const cli_option *option = syntax->options; option; option = next(syntax, option)) {
        if (is_long ? strlen(option->name) == length - 2 &&
                          strncmp(option->name, word + 2, length - 2) == 0
                    : option->letter == word[1])
            return option;
    }
    exit(cli_fail(CLI_USAGE, "unknown option '%s'; see '%s --help'", word, cli_command()));
}

/* Returns how many words the option took. */
static int read_option(const cli_syntax *syntax, char **words) {
    if (strcmp(words[0], "-h") == 0 || strcmp(words[0], "--help") == 0) {
        print_help(syntax);
        exit(cli_finish_output(0));
    }
    const char *attached;
    const cli_option *option = find_option(syntax, words[0], &attached);
    if (option->flag) {
        if (attached)
            exit(cli_fail(CLI_USAGE, "--%s takes no value", option->name));
        *option->flag = true;
        return 1;
    }
    const char *text = attached ? attached : words[1];
    if (!text)
        exit(cli_fail(CLI_USAGE, "%s needs a value: %s", words[0], option->value));
    char wanted[128];
    if (!store(option, text, wanted, sizeof wanted)) {
        int length = words[0][1] == '-' ? (int)strlen(option->name) + 2 : 2;
        exit(cli_fail(CLI_USAGE, "%.*s needs %s, not '%s'", length, words[0], wanted, text));
    }
    return attached ? 1 : 2;
}

char **cli_parse(const cli_syntax *syntax, int argc, char **argv) {
    int operands = 0;
    bool options_ended = false;
    for (int i = 1; i < argc;) {
        if (options_ended || argv[i][0] != '-' || !argv[i][1]) {
            argv[operands++] = argv[i++];
            options_ended |= syntax->wraps_program;
        } else if (strcmp(argv[i], "--") == 0) {
            options_ended = true;
            i++;
        } else {
            i += read_option(syntax, argv + i);
        }
    }
    if (!syntax->wraps_program && operands > syntax->max_operands)
        exit(cli_fail(CLI_USAGE, "unexpected argument '%s'; see '%s --help'",
                      argv[syntax->max_operands], cli_command()));
    argv[operands] = NULL;
    return argv;
}
