/* Ids, and the handshake that proves their key. */
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

/* ---- Ids ------------------------------------------------------------------------------------- */

enum {
    ID_ADDRESSES = 12,
    V4_OFFSET = 12
};

static const char id_mark[4] = {'g', 's', 'i', '1'};

typedef struct packed_id {
    char mark[4];
    uint16_t port, address_count;
    uint64_t machine;
    gs_digest secret;
    struct in6_addr addresses[ID_ADDRESSES]; /* IPv4 in its mapped form */
    uint64_t unused, checksum;
} packed_id;

_Static_assert(sizeof(packed_id) == sizeof(gradsync_id), "the layout fills an id");

static uint64_t checksum(const packed_id *fields) {
    return gs_digest_prefix(gs_sha256(fields, offsetof(packed_id, checksum)));
}

gradsync_status gs_id_generate(uint16_t port, gs_id *id) {
    *id = (gs_id){.machine = gs_machine_id(), .port = port};
    if (port)
        id->addresses = gs_addresses_of_machine();
    return gs_digest_random(&id->secret);
}

static struct in6_addr pack(const gs_address *address) {
    if (address->any.sa_family == AF_INET6)
        return address->v6.sin6_addr;
    struct in6_addr mapped = {.s6_addr = {[10] = 0xff, [11] = 0xff}};
    memcpy(mapped.s6_addr + V4_OFFSET, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    return mapped;
}

static gs_address unpack(const struct in6_addr *packed) {
    if (!IN6_IS_ADDR_V4MAPPED(packed))
        return (gs_address){.v6 = {.sin6_family = AF_INET6, .sin6_addr = *packed}};
    gs_address address = {.v4.sin_family = AF_INET};
    memcpy(&address.v4.sin_addr, packed->s6_addr + V4_OFFSET, sizeof address.v4.sin_addr);
    return address;
}

gradsync_id gs_id_encode(const gs_id *id) {
    packed_id fields = {.port = id->port, .machine = id->machine, .secret = id->secret};
    memcpy(fields.mark, id_mark, sizeof id_mark);
    for (int i = 0; i < id->addresses.count && i < ID_ADDRESSES; i++)
        fields.addresses[fields.address_count++] = pack(&id->addresses.items[i]);
    fields.checksum = checksum(&fields);
    gradsync_id bytes;
    memcpy(&bytes, &fields, sizeof bytes);
    return bytes;
}

bool gs_id_decode(const gradsync_id *bytes, gs_id *id) {
    packed_id fields;
    memcpy(&fields, bytes, sizeof fields);
    if (memcmp(fields.mark, id_mark, sizeof id_mark) != 0 || fields.address_count > ID_ADDRESSES ||
        fields.checksum != checksum(&fields))
        return false;
    *id = (gs_id){.secret = fields.secret, .machine = fields.machine, .port = fields.port};
    for (int i = 0; i < fields.address_count; i++) {
        gs_address address = unpack(&fields.addresses[i]);
        gs_addresses_add(&id->addresses, &address.any);
    }
    return true;
}

gradsync_status gs_id_create(bool this_machine_only, gradsync_id *id) {
    gs_id fields;
    GS_TRY(gs_id_generate(this_machine_only ? 0 : gs_free_port(true), &fields));
    *id = gs_id_encode(&fields);
    return GRADSYNC_OK;
}

gradsync_id gs_id_confine(const gradsync_id *id) {
    gs_id fields;
    if (!gs_id_decode(id, &fields))
        return *id;
    return gs_id_encode(&(gs_id){.secret = fields.secret, .machine = fields.machine});
}

gradsync_status gs_rendezvous_from_id(const gradsync_id *id, int rank, int size,
                                      gs_rendezvous *rendezvous) {
    gs_id fields;
    if (size < 1 || size > GRADSYNC_MAX_RANKS)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "a group has 1 to %d ranks, not %d",
                        GRADSYNC_MAX_RANKS, size);
    if (rank < 0 || rank >= size)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "a group of %d has no rank %d", size, rank);
    if (!gs_id_decode(id, &fields))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "the id is damaged, or did not come from gradsync_id_create()");
    bool on_its_machine = fields.machine == gs_machine_id();
    if (!on_its_machine && (rank == 0 || fields.port == 0))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "rank %d must run on the machine where its id was made%s", rank,
                        rank == 0 ? "" : ", since its group is for one machine only");
    bool uses_network = fields.port != 0 && (rank == 0 || !on_its_machine);
    *rendezvous = (gs_rendezvous){.rank = rank,
                                  .size = size,
                                  .local_rank = -1,
                                  .kind = uses_network ? GS_RENDEZVOUS_TCP : GS_RENDEZVOUS_LOCAL,
                                  .key = fields.secret,
                                  .port = fields.port,
                                  .addresses = fields.addresses,
                                  .from_id = true};
    return GRADSYNC_OK;
}

/* ---- The handshake --------------------------------------------------------------------------- */

/* Structs are sent as raw bytes. On a machine with another byte order, `protocol` does not
 * match. */
static const gs_challenge blank = {.name = {'g', 'r', 'a', 'd', 's', 'y', 'n', 'c'}, .protocol = 2};

gs_identity gs_identity_of(const gs_rendezvous *rendezvous) {
    gs_identity self = {.rank = rendezvous->rank,
                        .size = rendezvous->size,
                        .pid = getpid(),
                        .machine = gs_machine_id()};
    gs_hostname(self.host);
    return self;
}

uint64_t gs_local_name(const gs_digest *key, uint64_t machine) {
    return gs_digest_prefix(gs_hmac(key, &machine, sizeof machine));
}

gs_digest gs_torch_store_key(const gs_rendezvous *rendezvous, const gs_digest *secret) {
    return gs_hmac(&rendezvous->key, secret, sizeof *secret);
}

gradsync_status gs_challenge_generate(gs_challenge *challenge) {
    *challenge = blank;
    return gs_digest_random(&challenge->nonce);
}

static bool is_valid(const gs_identity *identity) {
    return identity->rank >= 0 && identity->rank < identity->size &&
           identity->size <= GRADSYNC_MAX_RANKS && identity->host[GS_HOSTNAME_SIZE - 1] == '\0';
}

gs_hello_kind gs_hello_check(const gs_hello *hello, const gs_challenge *sent,
                             const gs_digest *key) {
    if (memcmp(&hello->challenge, sent, sizeof *sent) != 0 || !is_valid(&hello->identity))
        return GS_HELLO_GARBLED;
    gs_digest proof = gs_hmac(key, hello, offsetof(gs_hello, proof));
    return gs_digest_equal(&proof, &hello->proof) ? GS_HELLO_GOOD : GS_HELLO_WRONG_KEY;
}

gs_answer gs_answer_make(const gs_hello *hello, const gs_identity *self, const gs_digest *key) {
    gs_answer answer = {.nonce = hello->nonce, .identity = *self};
    answer.proof = gs_hmac(key, &answer, offsetof(gs_answer, proof));
    return answer;
}

int gs_handshake(int socket, const gs_digest *key, const gs_identity *self,
                 const gs_wait *for_challenge, const gs_wait *wait, gs_identity *rank0) {
    gs_hello hello = {.identity = *self};
    if (!gs_socket_receive(socket, &hello.challenge, sizeof hello.challenge, for_challenge))
        return errno;
    if (memcmp(hello.challenge.name, blank.name, sizeof blank.name) != 0)
        return EPROTO;
    if (hello.challenge.protocol != blank.protocol)
        return EPROTONOSUPPORT;
    if (gs_digest_random(&hello.nonce) != GRADSYNC_OK)
        return ENODATA;
    hello.proof = gs_hmac(key, &hello, offsetof(gs_hello, proof));
    gs_answer answer;
    if (!gs_socket_send(socket, &hello, sizeof hello, wait) ||
        !gs_socket_receive(socket, &answer, sizeof answer, wait))
        return errno;
    gs_answer expected = gs_answer_make(&hello, &answer.identity, key);
    if (!gs_digest_equal(&expected.proof, &answer.proof) || !is_valid(&answer.identity))
        return EKEYREJECTED;
    *rank0 = answer.identity;
    return 0;
}
