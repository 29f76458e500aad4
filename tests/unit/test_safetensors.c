#include "fixture.h"
#include "safetensors/safetensors.h"

#include <stdio.h>
#include <stdlib.h>

static char *parsed_text;
static gs_file_header header;

static void forget(void) {
    gs_file_header_free(&header);
    free(parsed_text);
    parsed_text = NULL;
}

TestSuite(safetensors, .fini = forget);

/* The copy has no room to spare, so that ASan sees an overrun. */
static gradsync_status parse_bytes(const char *json, size_t length) {
    forget();
    parsed_text = malloc(length + 1);
    cr_assert(parsed_text);
    return gs_file_header_parse(memcpy(parsed_text, json, length), length, &header);
}

/* Takes ' for ". */
static gradsync_status parse(const char *json) {
    char text[1024];
    size_t length = strlen(json);
    for (size_t i = 0; i < length; i++)
        text[i] = (char)(json[i] == '\'' ? '"' : json[i]);
    return parse_bytes(text, length);
}

#define BYTE "{'dtype':'U8','shape':[1],'data_offsets':[0,1]}"
#define EMPTY "{'dtype':'U8','shape':[0],'data_offsets':[0,0]}"

static const char sample[] =
    "{ 'w\\u00e9\\ud83d\\ude00\\n\\/\\'' : { 'shape' : [ 2 , 3 ] , 'data_offsets' : [1, 13],\r\n"
    "'dtype':'BF16'}, '__metadata__':{'gradsync.crc32.b':'0000002a','gradsync.crc32.gone':"
    "'00000000','any':'thing'},'b':" BYTE ",'\xe6\x97\xa5':" EMPTY ","
    "'new':{'dtype':'Q3','shape':[],'data_offsets':[13,20]}}  ";

Test(safetensors, reads_any_spelling) {
    cr_assert_eq(parse(sample), GRADSYNC_OK, "%s", gradsync_last_error());
    cr_assert(header.num_tensors == 4 && header.data_bytes == 20 && !header.version);
    const gs_file_tensor *w = gs_file_header_find(&header, "w\xc3\xa9\xf0\x9f\x98\x80\n/\"");
    cr_assert(w && w->count == 6 && w->begin == 1 && w->position == 0 && !w->has_checksum);
    gs_shape shape = gs_file_tensor_shape(w);
    cr_assert(shape.num_dimensions == 2 && shape.of[0] == 2 && shape.of[1] == 3);
    cr_assert_eq(gs_file_header_find(&header, "b")->checksum, 42);
    cr_assert(gs_file_header_find(&header, "\xe6\x97\xa5") && !gs_file_header_find(&header, "w"));
    cr_assert(parse("{}") == GRADSYNC_OK && parse("{'__metadata__':null}") == GRADSYNC_OK);
}

Test(safetensors, refuses_with_the_cause) {
    static const char *const cases[][2] = {
        {"", "expected '{' at byte 0"},
        {"{}x", "only white space"},
        {"{'a':" BYTE ",}", "a string"},
        {"{'a':" BYTE, "',' or '}'"},
        {"{'a", "end of the string"},
        {"{'a\n':" BYTE "}", "end of the string"},
        {"{'\xff':" BYTE "}", "UTF-8"},
        {"{'\xc0\x80':" BYTE "}", "UTF-8"},
        {"{'\xed\xa0\x80':" BYTE "}", "UTF-8"},
        {"{'\\u0000':" BYTE "}", "escape"},
        {"{'\\ud800':" BYTE "}", "escape"},
        {"{'\\udc00\\udc00':" BYTE "}", "escape"},
        {"{'\\x41':" BYTE "}", "escape"},
        {"{'\\u12", "escape"},
        {"{'a':" EMPTY ",'\\u0061':" EMPTY "}", "\"a\" comes twice"},
        {"{'a':" BYTE ",'b':" BYTE "}", "overlaps"},
        {"{'a':{'dtype':'U8','shape':[1],'data_offsets':[1,2]}}", "\"a\" follows a gap"},
        {"{'a':{'dtype':'F32','shape':[1],'data_offsets':[0,1]}}", "\"a\": its 1 bytes do not fit"},
        {"{'a':{'dtype':'U8','shape':[4294967296,4294967296],'data_offsets':[0,0]}}", "not fit"},
        {"{'a':{'dtype':'U8','shape':[2305843009213693952],'data_offsets':[0,0]}}", "not fit"},
        {"{'a':{'data_offsets':[1,0]}}", "not a range"},
        {"{'a':{'data_offsets':[0]}}", "not a range"},
        {"{'a':{'shape':[18446744073709551616]}}", "below 2^64"},
        {"{'a':{'shape':[-1]}}", "whole number"},
        {"{'a':{'shape':[01]}}", "whole number"},
        {"{'a':{'shape':[1.0]}}", "',' or ']'"},
        {"{'a':{'shape':[[1]]}}", "whole number"},
        {"{'a':{'shape':[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]}}",
         "limit of 32"},
        {"{'a':{'shape':[],'shape':[]}}", "comes twice"},
        {"{'a':{'dtype':'U8'}}", "lacks"},
        {"{'a':{'strides':[1]}}", "unknown field \"strides\""},
        {"{'__metadata__':{'a':{}}}", "a string"},
        {"{'__metadata__':{},'__metadata__':{}}", "comes twice"},
        {"{'__metadata__':{'gradsync.crc32.a':'12'}}", "8 hex digits"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_refused(parse(cases[i][0]), GRADSYNC_ERR_FILE, cases[i][1]);
    assert_refused(parse_bytes("{}\0", 3), GRADSYNC_ERR_FILE, "only white space");
}

Test(safetensors, has_limits) {
    size_t length = GS_MAX_HEADER_BYTES, found;
    cr_assert_eq(gs_file_header_length((char *)&length, &found), GRADSYNC_OK);
    length++;
    assert_refused(gs_file_header_length((char *)&length, &found), GRADSYNC_ERR_FILE, "16 MiB");
    assert_refused(gs_file_header_length("PK\3\4\0\0\10\10", &found), GRADSYNC_ERR_FILE, "zip");
    char *json = malloc(GS_MAX_HEADER_BYTES);
    cr_assert(json);
    length = 0;
    for (int count = 1; count <= GS_MAX_FILE_TENSORS + 1; count++) {
        length += (size_t)snprintf(
            json + length, 100, "%c\"%d\":{\"dtype\":\"U8\",\"shape\":[0],\"data_offsets\":[0,0]}",
            length ? ',' : '{', count);
        json[length] = '}';
        if (count == GS_MAX_FILE_TENSORS)
            cr_assert_eq(parse_bytes(json, length + 1), GRADSYNC_OK);
    }
    assert_refused(parse_bytes(json, length + 1), GRADSYNC_ERR_FILE, "100000 tensors");
    free(json);
}

Test(safetensors, reads_what_it_writes) {
    char name[128] = "", text[2048];
    for (size_t i = 0; i < sizeof name - 1; i++)
        name[i] = (char)(i + 1);
    gradsync_tensor tensor = {.name = name, .count = 3, .dtype = GRADSYNC_I64};
    gs_placement placement = {0, 0xfedcba98};
    size_t length = gs_file_header_write(&tensor, &placement, 1, text), json_bytes;
    cr_assert(length % 8 == 0 && length == gs_file_header_write(&tensor, &placement, 1, NULL));
    cr_assert(gs_file_header_length(text, &json_bytes) == GRADSYNC_OK && json_bytes == length - 8);
    cr_assert_eq(parse_bytes(text + 8, json_bytes), GRADSYNC_OK, "%s", gradsync_last_error());
    const gs_file_tensor *found = gs_file_header_find(&header, name);
    cr_assert(found && found->end == 24 && found->checksum == placement.checksum);
    cr_assert_str_eq(header.version, "1");
}

static size_t mutate(char *json, size_t length) {
    static const char *const tokens[] = {
        "\"", "\\", "\\u", "\\ud800", "{", "}",    "[", "]",    ",",    ":",
        "0",  "9",  " ",   "F32",     "-", "null", "a", "\xf0", "\x80", "99999999999"};
    const char *token = tokens[random_below(COUNT(tokens))];
    size_t at = random_below(length), removed = gs_min(random_below(3), length - at);
    size_t added = random_below(4) ? strlen(token) : 0;
    memmove(json + at + added, json + at + removed, length - at - removed);
    for (size_t i = 0; i < added; i++)
        json[at + i] = token[i];
    if (random_below(8) == 0)
        json[at] = (char)random_below(256);
    return random_below(32) ? length + added - removed : at + 1;
}

/* What is accepted has tensors that can be found, and that cover the data exactly. */
Test(safetensors, withstands_fuzzing) {
    int accepted = 0;
    for (int round = 0; round < 50000; round++) {
        char json[sizeof sample + 64];
        size_t length = sizeof sample - 1, covered = 0;
        for (size_t i = 0; i < length; i++)
            json[i] = (char)(sample[i] == '\'' ? '"' : sample[i]);
        for (uint64_t left = 1 + random_below(3); left > 0 && length > 0; left--)
            length = mutate(json, length);
        gradsync_status status = parse_bytes(json, length);
        bool sound = status == GRADSYNC_OK || status == GRADSYNC_ERR_FILE;
        for (size_t i = 0; status == GRADSYNC_OK && i < header.num_tensors; i++) {
            const gs_file_tensor *tensor = &header.tensors[i];
            gs_shape shape = gs_file_tensor_shape(tensor);
            sound &= gs_file_header_find(&header, tensor->name) == tensor &&
                     tensor->end <= header.data_bytes && gs_shape_count(&shape) == tensor->count;
            covered += tensor->end - tensor->begin;
        }
        if (!sound || (status == GRADSYNC_OK && covered != header.data_bytes))
            cr_assert_fail("round %d: %.*s", round, (int)length, json);
        accepted += status == GRADSYNC_OK;
    }
    cr_assert_gt(accepted, 1000);
}
