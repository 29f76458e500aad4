#include "snapshot_fixture.h"

#include <errno.h>
#include <sys/socket.h>

gradsync_status take_state(training_state state) {
    return gradsync_snapshot_take(me.group, state.tensors, state.count, me.stream);
}

gradsync_status restore_state(training_state state, bool *found) {
    return gradsync_snapshot_restore(me.group, state.tensors, state.count, me.stream, found);
}

static rank_context take_present_place(void) {
    rank_context as_started = me;
    me.rank = gradsync_rank(me.group);
    me.size = gradsync_num_workers(me.group);
    return as_started;
}

training_state present_state(size_t large, uint64_t key) {
    rank_context as_started = take_present_place();
    training_state state = mixed_state(large, key);
    me = as_started;
    return state;
}

void check_present(const char *where, training_state state, uint64_t key) {
    rank_context as_started = take_present_place();
    check_state(where, state, key);
    me = as_started;
}

void take_key(size_t large, uint64_t key) {
    OK(take_state(present_state(large, key)));
}

void check_restores(const char *where, size_t large, uint64_t key) {
    bool found = false;
    training_state state = present_state(large, 99);
    check_status(where, "the restore", restore_state(state, &found), GRADSYNC_OK);
    if (!found)
        fail_at(where, "no snapshot was found");
    check_present(where, state, key);
}

static faulty_network network;

static ssize_t faulty_send(int socket, const void *data, size_t size, int flags) {
    if (size < 16384 || (!network.is_broken && network.to_damage <= 0))
        return send(socket, data, size, flags);
    network.faults++;
    errno = ENETDOWN;
    if (network.is_broken)
        return -1;
    network.to_damage--;
    return send(socket, &(char){(char)~*(const char *)data}, 1, flags);
}

faulty_network *use_faulty_network(void) {
    replace_import("send", (void (*)(void))faulty_send);
    return &network;
}
