/* What the tests of snapshots share. */
#ifndef RANKS_SNAPSHOT_FIXTURE_H
#define RANKS_SNAPSHOT_FIXTURE_H

#include "checkpoint_fixture.h"

#include <stdatomic.h>

/* A size for mixed_state() with which shards travel in several pieces. */
enum {
    LARGE = 300000
};

gradsync_status take_state(training_state state);
gradsync_status restore_state(training_state state, bool *found);

/* These take the rank and the size from the group, and so follow a recovery. */
training_state present_state(size_t large, uint64_t key);
void take_key(size_t large, uint64_t key);
#define CHECK_PRESENT(state, key) check_present(HERE, state, key)
void check_present(const char *where, training_state state, uint64_t key);
#define CHECK_RESTORES(large, key) check_restores(HERE, large, key)
void check_restores(const char *where, size_t large, uint64_t key);

/* What happens to the large messages that this process sends, which are a snapshot's bytes. */
typedef struct faulty_network {
    atomic_bool is_broken;
    atomic_int to_damage; /* this many more */
    atomic_int faults;    /* so far */
} faulty_network;

faulty_network *use_faulty_network(void);

#endif
