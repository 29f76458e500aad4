#include "fuzz.h"

#include "bootstrap/bootstrap.h"
#include "control/protocol.h"

#include <stdlib.h>
#include <string.h>

static void insist(bool condition) {
    if (!condition)
        abort();
}

static void check_message(gs_message *message, size_t taken) {
    uint32_t size = message->size;
    size_t items = gs_message_items(message);
    insist(taken == GS_MESSAGE_HEADER + size && taken <= sizeof *message);
    gs_message_set_header(message, (gs_message_kind)message->kind, items);
    insist(message->size == size);
    if (message->kind == GS_MESSAGE_PROPOSAL || message->kind == GS_MESSAGE_FAILURE)
        insist(strlen(message->failure.text) < items && message->failure.status != GRADSYNC_OK);
    if (message->kind == GS_MESSAGE_AWAITED)
        insist(strlen(message->awaited) < items);
    if (message->kind == GS_MESSAGE_ARRIVAL)
        insist(message->arrival.kind < GS_SETUP_KINDS);
    if (message->kind == GS_MESSAGE_REPORT) {
        char text[GS_CALL_TEXT_SIZE];
        const gs_position *position = &message->report.status.position;
        insist(message->report.calls.first - 1 + items <= position->calls);
        insist(strlen(gs_call_describe(&position->last, text)) < sizeof text);
    }
}

bool fuzz_message(const uint8_t *data, size_t size) {
    gs_message message;
    memset(&message, 0xff, sizeof message);
    ptrdiff_t taken = gs_message_decode(data, size, &message);
    /* Asking for more than a link's buffer holds would stall the link. */
    insist(taken != 0 || size < sizeof message);
    if (taken <= 0)
        return false;
    insist((size_t)taken <= size);
    check_message(&message, (size_t)taken);
    insist(gs_message_decode(data, (size_t)taken - 1, &message) == 0);
    return true;
}

bool fuzz_id(const uint8_t *data, size_t size) {
    gradsync_id bytes = {0};
    memcpy(&bytes, data, size < sizeof bytes ? size : sizeof bytes);
    /* A right checksum lets the bytes reach the rest of the decoder. */
    size_t summed = sizeof bytes - sizeof(uint64_t);
    memcpy(bytes.bytes + summed, gs_sha256(&bytes, summed).bytes, sizeof(uint64_t));
    gs_id id, again;
    if (!gs_id_decode(&bytes, &id))
        return false;
    bytes = gs_id_encode(&id);
    insist(gs_id_decode(&bytes, &again) && again.addresses.count == id.addresses.count);
    insist(again.port == id.port && gs_digest_equal(&again.secret, &id.secret));
    return true;
}

bool fuzz_hostlist(const uint8_t *data, size_t size) {
    char *text = strndup((const char *)data, size);
    gs_hostlist hosts, again;
    bool is_list = gs_hostlist_decode(text, &hosts);
    if (is_list) {
        insist(gs_hostlist_decode(hosts.first, &again) && !again.has_others);
        insist(!strcmp(again.first, hosts.first) && (hosts.has_others || !strchr(text, ',')));
        if (gs_hostlist_first_shared(text, text, again.first))
            insist(gs_hostlist_decode(again.first, &hosts) && !hosts.has_others);
    }
    free(text);
    return is_list;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool (*const decoders[])(const uint8_t *, size_t) = {fuzz_message, fuzz_id,
                                                                fuzz_hostlist};
    if (size > 0)
        decoders[data[0] % 3](data + 1, size - 1);
    return 0;
}
