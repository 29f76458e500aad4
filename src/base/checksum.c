#include "base/checksum.h"
#include "base/portable.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/random.h>

uint64_t gs_quick_checksum(const void *data, size_t bytes) {
    uint64_t checksum = 0, word = 0;
    size_t at = 0;
    for (; at + sizeof word <= bytes; at += sizeof word) {
        memcpy(&word, (const char *)data + at, sizeof word);
        checksum += gs_mix(at, word);
    }
    if (at == bytes)
        return checksum;
    word = 0;
    memcpy(&word, (const char *)data + at, bytes - at);
    return checksum + gs_mix(at, word);
}

/* ---- CRC-32 ---------------------------------------------------------------------------------- */

/* A word holds a polynomial over GF(2), with x^0 in its highest bit. Products are taken modulo the
 * CRC's polynomial. */

#define X_TO_THE(power) (0x80000000U >> (power))

static uint32_t times_x(uint32_t a) {
    return a >> 1 ^ (a & 1 ? 0xedb88320U : 0);
}

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b))
        product ^= a & X_TO_THE(0) ? b : 0;
    return product;
}

static uint32_t times_power(uint32_t a, uint32_t base, uint64_t exponent) {
    for (; exponent; exponent >>= 1, base = multiply(base, base))
        if (exponent & 1)
            a = multiply(a, base);
    return a;
}

uint32_t gs_crc32_term(uint32_t crc_of_part, uint64_t bytes_after) {
    return times_power(crc_of_part, X_TO_THE(8), bytes_after);
}

enum {
    LANES = 8,
    LANE_BYTES = 16,
    STRIDE = LANES * LANE_BYTES
};

/* Slicing by 8: table k holds the CRC of one byte followed by k zero bytes. */
static uint32_t tables[8][256];
/* These move the two halves of a lane one stride ahead. */
static uint64_t stride_factors[2];

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++)
                crc = times_x(crc);
            tables[k][byte] = crc;
        }
    }
    /* The carry-less product of a half and a factor, read as a lane, has gained x^33. */
    stride_factors[0] = times_power(X_TO_THE(0), X_TO_THE(1), 8 * STRIDE + 64 - 33);
    stride_factors[1] = times_power(X_TO_THE(0), X_TO_THE(1), 8 * STRIDE - 33);
}

static uint32_t divide_by_table(uint32_t rest, const unsigned char *bytes, size_t size) {
    for (; size >= 8; size -= 8, bytes += 8) {
        uint32_t next = 0;
        for (int k = 0; k < 4; k++)
            next ^= tables[7 - k][(bytes[k] ^ rest >> 8 * k) & 0xff] ^ tables[3 - k][bytes[4 + k]];
        rest = next;
    }
    for (; size > 0; size--)
        rest = rest >> 8 ^ tables[0][(*bytes++ ^ rest) & 0xff];
    return rest;
}

#ifdef __x86_64__
#include <immintrin.h>

/* Folds each stride into the next, which keeps the remainder. The tables divide the last one. */
__attribute__((target("pclmul"))) static uint32_t
divide_by_folding(uint32_t rest, const unsigned char *bytes, size_t strides) {
    const __m128i factors = _mm_loadu_si128((const void *)stride_factors);
    __m128i lanes[LANES];
    for (size_t i = 0; i < LANES; i++)
        lanes[i] = _mm_loadu_si128((const void *)(bytes + i * LANE_BYTES));
    lanes[0] ^= _mm_cvtsi32_si128((int)rest);
    while (--strides > 0) {
        bytes += STRIDE;
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES; i++)
            lanes[i] = _mm_clmulepi64_si128(lanes[i], factors, 0x00) ^
                       _mm_clmulepi64_si128(lanes[i], factors, 0x11) ^
                       _mm_loadu_si128((const void *)(bytes + i * LANE_BYTES));
    }
    return divide_by_table(0, (const unsigned char *)lanes, STRIDE);
}
#endif

uint32_t gs_crc32(uint32_t crc, const void *data, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    const unsigned char *bytes = data;
    uint32_t rest = ~crc;
#ifdef __x86_64__
    if (size >= STRIDE && __builtin_cpu_supports("pclmul")) {
        rest = divide_by_folding(rest, bytes, size / STRIDE);
        bytes += size - size % STRIDE;
        size %= STRIDE;
    }
#endif
    return ~divide_by_table(rest, bytes, size);
}

/* ---- HMAC-SHA-256 ---------------------------------------------------------------------------- */

enum {
    BLOCK = 64
};

typedef struct hasher {
    uint32_t state[8];
    uint8_t block[BLOCK];
    uint64_t length;
} hasher;

static const hasher fresh = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                       0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits) {
    return word >> bits | word << (32 - bits);
}

static void expand(const uint8_t *block, uint32_t schedule[64]) {
    for (int i = 0; i < 16; i++, block += 4)
        schedule[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
    for (int i = 16; i < 64; i++) {
        uint32_t far = schedule[i - 15], near = schedule[i - 2];
        schedule[i] = schedule[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) +
                      schedule[i - 7] + (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
}

static void compress(hasher *hash) {
    uint32_t schedule[64], *state = hash->state;
    expand(hash->block, schedule);
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3], e = state[4], f = state[5],
             g = state[6], h = state[7];
    for (int i = 0; i < 64; i++) {
        uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                         round_constants[i] + schedule[i];
        uint32_t second =
            (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + first;
        d = c, c = b, b = a, a = first + second;
    }
    const uint32_t sums[] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++)
        state[i] += sums[i];
}

static void add_byte(hasher *hash, uint8_t byte) {
    hash->block[hash->length++ % BLOCK] = byte;
    if (hash->length % BLOCK == 0)
        compress(hash);
}

static gs_digest finish(hasher *hash, const uint8_t *data, size_t size) {
    for (size_t done = 0, part; done < size; done += part) {
        part = gs_min(size - done, BLOCK - hash->length % BLOCK);
        memcpy(hash->block + hash->length % BLOCK, data + done, part);
        hash->length += part;
        if (hash->length % BLOCK == 0)
            compress(hash);
    }
    uint64_t bits = hash->length * 8;
    add_byte(hash, 0x80);
    while (hash->length % BLOCK != BLOCK - sizeof bits)
        add_byte(hash, 0);
    for (int shift = 56; shift >= 0; shift -= 8)
        add_byte(hash, (uint8_t)(bits >> shift));
    gs_digest digest;
    for (size_t i = 0; i < sizeof digest; i++)
        digest.bytes[i] = (uint8_t)(hash->state[i / 4] >> (24 - i % 4 * 8));
    return digest;
}

gs_digest gs_sha256(const void *data, size_t size) {
    hasher hash = fresh;
    return finish(&hash, data, size);
}

static gs_digest hash_behind_key(const gs_digest *key, uint8_t pad, const void *data, size_t size) {
    hasher hash = fresh;
    for (size_t i = 0; i < BLOCK; i++)
        add_byte(&hash, i < sizeof *key ? key->bytes[i] ^ pad : pad);
    return finish(&hash, data, size);
}

gs_digest gs_hmac(const gs_digest *key, const void *data, size_t size) {
    gs_digest inner = hash_behind_key(key, 0x36, data, size);
    return hash_behind_key(key, 0x5c, &inner, sizeof inner);
}

bool gs_digest_equal(const gs_digest *a, const gs_digest *b) {
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < sizeof *a; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}

uint64_t gs_digest_prefix(gs_digest digest) {
    uint64_t word;
    memcpy(&word, &digest, sizeof word);
    return word;
}

gradsync_status gs_digest_random(gs_digest *digest) {
    while (getrandom(digest, sizeof *digest, 0) != sizeof *digest) {
        if (errno != EINTR)
            return gs_error(GRADSYNC_ERR_SYSTEM, "cannot draw random bytes: %s", strerror(errno));
    }
    return GRADSYNC_OK;
}
