/* Network namespaces that pose as machines, each with a link to one switch. */
#ifndef RANKS_MACHINES_H
#define RANKS_MACHINES_H

#include "harness/suite.h"

enum {
    MACHINES = 3
};

/* Moves this process into a network of its own, so call it in a child. False without root. */
bool make_machines(void);
/* In a rank, before it joins. MASTER_ADDR is machine 0. */
void move_to_machine(int machine);
/* In `supervise`. */
bool set_link(int machine, bool is_up);

/* For a directory that the machines have shared. */
void remove_tree(const char *directory);

/* As pass_job(), for a job whose ranks join by themselves. */
void pass_on_machines(job plan);

#endif
