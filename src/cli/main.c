#include "cli/common/common.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"run", "start a program on several ranks", cli_run},
    {"status", "show what the ranks of a running job are doing", cli_status},
    {"check", "test a machine or a cluster before training on it", cli_check},
    {"plan", "draw the buckets of a model's gradients", cli_plan},
    {"bench", "measure a collective, or whole steps", cli_bench},
};

enum {
    COMMANDS = sizeof commands / sizeof *commands
};

static void print_help(FILE *out) {
    fputs("Usage: gradsync COMMAND [OPTIONS]\n\n"
          "Tools for data-parallel training with the gradsync library.\n\nCommands:\n",
          out);
    for (int i = 0; i < COMMANDS; i++)
        fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'gradsync COMMAND --help' describes a command, and 'gradsync --version' gives the "
          "version.\n",
          out);
}

static int dispatch(int argc, char **argv) {
    const char *name = argv[0];
    for (int i = 0; i < COMMANDS; i++) {
        if (strcmp(name, commands[i].name) == 0) {
            cli_set_command(name);
            return commands[i].run(argc, argv);
        }
    }
    if (strcmp(name, "--version") == 0)
        printf("gradsync %s\n", gradsync_version());
    else if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0)
        print_help(stdout);
    else
        return cli_fail(CLI_USAGE, "unknown command '%s'; see 'gradsync --help'", name);
    return 0;
}

/* Otherwise a file or socket of ours would take the place of a closed standard stream. */
static void reserve_standard_streams(int flags) {
    int descriptor;
    do
        descriptor = open("/dev/null", flags);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO);
    if (descriptor >= 0)
        close(descriptor);
}

static void do_nothing(int number) {
    (void)number;
}

/* A write past `ulimit -f` then fails with an error. A handler, unlike SIG_IGN, is not inherited by
 * the programs that `gradsync run` starts. */
static void survive_file_size_limit(void) {
    if (signal(SIGXFSZ, do_nothing) == SIG_IGN)
        signal(SIGXFSZ, SIG_IGN);
}

int main(int argc, char **argv) {
    survive_file_size_limit();
    if (argc < 2) {
        print_help(stderr);
        return CLI_USAGE;
    }
    /* Ranks get usable streams. For the other commands, using a closed stream stays an error. */
    reserve_standard_streams(strcmp(argv[1], "run") == 0 ? O_RDWR : O_PATH);
    return cli_finish_output(dispatch(argc - 1, argv + 1));
}
