#include "base/checksum.h"
#include "fixture.h"

static uint32_t bit_by_bit(const unsigned char *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t bit = 0; bit < 8 * size; bit++)
        crc = (crc ^ bytes[bit / 8] >> bit % 8) & 1 ? crc >> 1 ^ 0xedb88320U : crc >> 1;
    return ~crc;
}

Test(crc32, has_the_standard_check_value) {
    cr_assert_eq(gs_crc32(0, "123456789", 9), 0xcbf43926);
}

Test(crc32, follows_the_definition_wherever_the_data_is_split) {
    unsigned char bytes[70];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)random_below(256);
    for (size_t size = 0; size <= sizeof bytes; size++)
        for (size_t cut = 0; cut <= size; cut++)
            cr_assert_eq(gs_crc32(gs_crc32(0, bytes, cut), bytes + cut, size - cut),
                         bit_by_bit(bytes, size), "%zu bytes, cut at %zu", size, cut);
}

Test(crc32, long_data_agrees_whole_continued_and_in_terms) {
    unsigned char bytes[1100];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)random_below(256);
    for (size_t size = 0; size < sizeof bytes; size++) {
        const unsigned char *data = bytes + random_below(sizeof bytes - size);
        size_t cut = random_below(size + 1), after = size - cut;
        uint32_t expected = bit_by_bit(data, size), first = gs_crc32(0, data, cut);
        cr_assert_eq(gs_crc32(0, data, size), expected, "%zu bytes", size);
        cr_assert_eq(gs_crc32(first, data + cut, after), expected, "%zu bytes", size);
        cr_assert_eq(gs_crc32_term(first, after) ^ gs_crc32(0, data + cut, after), expected);
    }
}
