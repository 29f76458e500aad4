#include "bootstrap/torch_store.h"

#include "net/socket.h"

#include <errno.h>
#include <string.h>

enum {
    VALIDATE = 0,
    SET = 1,
    GET = 3,
    CHECK = 5
};

static const char key[] = "/gradsync/id";

typedef struct store_request {
    size_t size;
    uint8_t bytes[64 + sizeof(gradsync_id)];
} store_request;

static store_request begin(uint8_t opcode) {
    return (store_request){.size = 1, .bytes = {opcode}};
}

static void add(store_request *to, const void *data, size_t size) {
    memcpy(to->bytes + to->size, data, size);
    to->size += size;
}

static void add_string(store_request *to, const void *data, uint64_t size) {
    add(to, &size, sizeof size);
    add(to, data, size);
}

static bool ask(int socket, const store_request *question, void *answer, size_t size,
                double deadline) {
    return gs_socket_send(socket, question->bytes, question->size, deadline) &&
           gs_socket_receive(socket, answer, size, deadline);
}

static bool refuse(int error) {
    errno = error;
    return false;
}

bool gs_torch_store_greet(int socket, double deadline) {
    store_request greeting = begin(VALIDATE);
    add(&greeting, &(uint32_t){0x3C85F7CE}, sizeof(uint32_t));
    return ask(socket, &greeting, NULL, 0, deadline);
}

static bool has_key(int socket, double deadline) {
    store_request check = begin(CHECK);
    add(&check, &(uint64_t){1}, sizeof(uint64_t));
    add_string(&check, key, strlen(key));
    uint8_t absent;
    if (!ask(socket, &check, &absent, sizeof absent, deadline))
        return false;
    return absent == 0 || refuse(absent == 1 ? ENOENT : EPROTO);
}

bool gs_torch_store_write(int socket, const gs_id *id, double deadline) {
    gradsync_id bytes = gs_id_encode(id);
    store_request set = begin(SET);
    add_string(&set, key, strlen(key));
    add_string(&set, &bytes, sizeof bytes);
    return ask(socket, &set, NULL, 0, deadline) && has_key(socket, deadline);
}

bool gs_torch_store_read(int socket, gs_id *id, double deadline) {
    store_request get = begin(GET);
    add_string(&get, key, strlen(key));
    uint64_t size;
    gradsync_id bytes;
    if (!has_key(socket, deadline) || !ask(socket, &get, &size, sizeof size, deadline))
        return false;
    if (size != sizeof bytes)
        return refuse(EPROTO);
    return gs_socket_receive(socket, &bytes, sizeof bytes, deadline) &&
           (gs_id_decode(&bytes, id) || refuse(EPROTO));
}
