/* Digests, host lists, ids, messages and the handshake, on chosen and on mutated bytes. */
#include "fuzz.h"

#include "bootstrap/bootstrap.h"
#include "control/protocol.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void expect_digest(gs_digest digest, const char *expected) {
    char text[2 * sizeof digest + 1];
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(text + 2 * i, 3, "%02x", digest.bytes[i]);
    cr_expect_str_eq(text, expected);
}

Test(digest, matches_the_examples_of_fips_180_and_rfc_4231) {
    const char *two_blocks = "abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
    const char *question = "what do ya want for nothing?";
    expect_digest(gs_sha256("abc", 3),
                  "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    expect_digest(gs_sha256(two_blocks, strlen(two_blocks)),
                  "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
    expect_digest(gs_hmac(&(gs_digest){"Jefe"}, question, strlen(question)),
                  "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

static const struct {
    const char *list, *first;
    bool has_others;
} host_lists[] = {
    {"gpu1", "gpu1", false},
    {" a-b.c_d\n", "a-b.c_d", false},
    {"gpu[7]", "gpu7", false},
    {"gpu[07-07]x", "gpu07x", false},
    {"gpu[008-011,15],login2", "gpu008", true},
    {"r[1-2]n[01-04]", "r1n01", true},
    {"r[1]n[3,5].ib", "r1n3.ib", true},
    {"a,b[1-2]", "a", true},
    {"n[1-99999999999999999999999]", "n1", true},
};

Test(hostlist, gives_the_first_host_and_whether_there_are_more) {
    for (size_t i = 0; i < sizeof host_lists / sizeof *host_lists; i++) {
        gs_hostlist hosts;
        cr_assert(gs_hostlist_decode(host_lists[i].list, &hosts), "%s", host_lists[i].list);
        cr_expect_str_eq(hosts.first, host_lists[i].first);
        cr_expect_eq(hosts.has_others, host_lists[i].has_others, "%s", host_lists[i].list);
    }
}

Test(hostlist, refuses_what_is_malformed_or_too_long) {
    char long_name[GS_HOST_SIZE + 1] = {0};
    memset(long_name, 'a', GS_HOST_SIZE);
    const char *lists[] = {"",      ",",     "a,",    "a b",  "a[", "a[]",    "a[1",
                           "a[1-]", "a[-1]", "a[1,]", "a[x]", "a]", "a[[1]]", long_name};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        cr_expect_not(gs_hostlist_decode(lists[i], &(gs_hostlist){0}), "%s", lists[i]);
}

static gradsync_id sample_id(void) {
    gs_id id = {.secret = {"secret"}, .machine = 77, .port = 4242};
    gs_address address;
    for (int i = 0; i < 2; i++) {
        cr_assert(gs_address_parse(i ? "2001:db8::1" : "192.0.2.1", &address));
        gs_addresses_add(&id.addresses, &address.any);
    }
    return gs_id_encode(&id);
}

Test(id, keeps_its_fields_and_shows_any_flipped_bit) {
    gradsync_id bytes = sample_id();
    gs_id id;
    char text[INET6_ADDRSTRLEN];
    cr_assert(gs_id_decode(&bytes, &id));
    cr_assert(id.port == 4242 && id.machine == 77 && id.addresses.count == 2);
    cr_expect_str_eq(gs_address_text(&id.addresses.items[0], text), "192.0.2.1");
    cr_expect_str_eq(gs_address_text(&id.addresses.items[1], text), "2001:db8::1");
    for (size_t bit = 0; bit < 8 * sizeof bytes; bit++) {
        gradsync_id damaged = bytes;
        ((uint8_t *)&damaged)[bit / 8] ^= 1U << bit % 8;
        cr_assert_not(gs_id_decode(&damaged, &id));
    }
}

Test(handshake, a_hello_holds_for_one_challenge_one_key_and_no_change) {
    gs_digest key = {"key"};
    gs_hello hello = {.identity = {.rank = 1, .size = 2}};
    gs_challenge later;
    cr_assert(!gs_challenge_generate(&hello.challenge) && !gs_challenge_generate(&later));
    hello.proof = gs_hmac(&key, &hello, offsetof(gs_hello, proof));
    cr_expect_eq(gs_hello_check(&hello, &hello.challenge, &key), GS_HELLO_GOOD);
    cr_expect_eq(gs_hello_check(&hello, &later, &key), GS_HELLO_GARBLED);
    cr_expect_eq(gs_hello_check(&hello, &hello.challenge, &(gs_digest){"other"}),
                 GS_HELLO_WRONG_KEY);
    for (size_t i = 0; i < sizeof hello; i++) {
        gs_hello changed = hello;
        ((uint8_t *)&changed)[i] ^= 1;
        cr_assert_neq(gs_hello_check(&changed, &hello.challenge, &key), GS_HELLO_GOOD);
    }
}

/* Both outcomes must occur, or the mutations never got near the edge of the format. */
static void mutate_and_decode(bool (*decode)(const uint8_t *, size_t), const void *sample,
                              size_t size) {
    enum {
        ROUNDS = 3000
    };
    static const uint8_t telling[] = {0, 1, 0x7f, 0x80, 0xff, '[', ']', ',', '-', '0', '9'};
    unsigned seed = 1;
    int decoded = 0;
    cr_assert(decode(sample, size));
    for (int round = 0; round < ROUNDS; round++) {
        size_t length = round % 8 ? size : 1 + (size_t)rand_r(&seed) % size;
        uint8_t *bytes = memcpy(malloc(length), sample, length);
        for (int changes = rand_r(&seed) % 4; changes > 0; changes--) {
            int choice = rand_r(&seed);
            bytes[(size_t)rand_r(&seed) % length] =
                choice % 2 ? telling[choice / 2 % sizeof telling] : (uint8_t)(choice >> 8);
        }
        decoded += decode(bytes, length);
        free(bytes);
    }
    cr_expect(decoded > 0 && decoded < ROUNDS, "%d decoded", decoded);
}

Test(fuzz, messages) {
    gs_message samples[GS_MESSAGE_KINDS] = {
        [GS_MESSAGE_REPORT] = {.report = {.status.position.calls = 9, .calls.first = 7}},
        [GS_MESSAGE_ARRIVAL] = {.arrival = {.kind = GS_SETUP_GATHER, .size = 3}},
        [GS_MESSAGE_PROPOSAL] = {.failure = {.status = GRADSYNC_ERR_PEER, .text = "no"}},
        [GS_MESSAGE_WELCOME] = {.welcome.machines = 1},
        [GS_MESSAGE_FINAL_CALLS] = {.calls.first = 1},
        [GS_MESSAGE_FAILURE] = {.failure = {.status = GRADSYNC_ERR_TIMEOUT, .text = "no"}},
    };
    for (gs_message_kind kind = 0; kind < GS_MESSAGE_KINDS; kind++) {
        gs_message_set_header(&samples[kind], kind,
                              kind == GS_MESSAGE_WELCOME || kind == GS_MESSAGE_HUB_STATUS ? 0 : 3);
        mutate_and_decode(fuzz_message, &samples[kind], GS_MESSAGE_HEADER + samples[kind].size);
    }
}

Test(fuzz, ids) {
    gradsync_id bytes = sample_id();
    mutate_and_decode(fuzz_id, &bytes, sizeof bytes);
}

Test(fuzz, host_lists) {
    for (size_t i = 0; i < sizeof host_lists / sizeof *host_lists; i++)
        mutate_and_decode(fuzz_hostlist, host_lists[i].list, strlen(host_lists[i].list));
}
