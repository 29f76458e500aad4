/* Checksums and signatures. */
#ifndef GRADSYNC_BASE_CHECKSUM_H
#define GRADSYNC_BASE_CHECKSUM_H

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* A quick checksum to tell whether two ranks hold the same bytes. It is 0 for no bytes. */
uint64_t gs_quick_checksum(const void *data, size_t bytes);

/* ---- CRC-32 ---------------------------------------------------------------------------------- */

/* The CRC-32 of zlib and PNG. */

/* `crc` is 0 to start, or an earlier result to continue from. */
uint32_t gs_crc32(uint32_t crc, const void *data, size_t size);

/* What a part adds to the CRC of a whole in which `bytes_after` follow it. The whole's CRC is the
 * exclusive or of these terms, so its parts can be checked in any order. */
uint32_t gs_crc32_term(uint32_t crc_of_part, uint64_t bytes_after);

/* ---- HMAC-SHA-256 ---------------------------------------------------------------------------- */

/* HMAC-SHA-256 (FIPS 180-4, RFC 2104) and random bytes, to prove a secret without sending it. */

typedef struct gs_digest {
    uint8_t bytes[32];
} gs_digest;

gs_digest gs_sha256(const void *data, size_t size);
gs_digest gs_hmac(const gs_digest *key, const void *data, size_t size);
/* Compares in constant time. */
bool gs_digest_equal(const gs_digest *a, const gs_digest *b);
/* Returns the digest's first eight bytes. */
uint64_t gs_digest_prefix(gs_digest digest);
gradsync_status gs_digest_random(gs_digest *digest);

#endif
