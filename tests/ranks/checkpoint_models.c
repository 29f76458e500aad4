/* Published models: several files with an index, folders, and 16-bit weights in wider tensors. */
#include "checkpoint_fixture.h"

#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

TestSuite(checkpoint_models, .init = enter_directory, .fini = remove_directory);

#define INDEX "model.safetensors.index.json"
#define FIRST "model-00001-of-00002.safetensors"
#define SECOND "model-00002-of-00002.safetensors"
#define MAP "\"weight_map\":{\"a\":\"" FIRST "\",\"b\":\"" SECOND "\",\"c\":\"" FIRST "\"}"
#define BAD_FILE(call, ...) (FAILS(call, GRADSYNC_ERR_FILE, __VA_ARGS__), SAME_ERROR_ON_ALL_RANKS())
#define ON_RANK_0(succeeds) CHECK(me.rank > 0 || (succeeds))

static void write_text(const char *path, const char *text) {
    if (me.rank > 0)
        return;
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* The files hold state 1, and the tensors state 2. The first file also has an old "b". */
static training_state publish(void) {
    const gradsync_tensor tensors[] = {TENSOR("a", .count = 5),
                                       TENSOR("b", .count = 7, GRADSYNC_BF16, .sharded = true),
                                       TENSOR("c", .count = 3, GRADSYNC_I64, .on_host = true)};
    training_state state = new_state(tensors, 3, 1), other = new_state(tensors, 3, 3);
    gradsync_tensor first[] = {state.tensors[0], other.tensors[1], state.tensors[2]};
    OK(save_state((training_state){first, 3}, FIRST));
    OK(save_state((training_state){state.tensors + 1, 1}, SECOND));
    write_text(INDEX, "{\"metadata\":{\"total_size\":58}," MAP "}");
    fill_state(state, 2);
    return state;
}

static void check_loads(training_state state, const char *path) {
    describe_case("%s", path);
    OK(load_state(state, path));
    CHECK_STATE(state, 1);
    fill_state(state, 2);
}

RANK_TEST(checkpoint_models, load_from_an_index_or_its_folder, .ranks = {2}) {
    training_state state = publish();
    check_loads(state, INDEX);
    check_loads(state, ".");
    write_text(INDEX,
               "\xef\xbb\xbf{\r\n " MAP ",\r\n \"metadata\": {\"total_size\": -1.5e+10, \"x\": "
               "[null, true, false, NaN, \"\\\"\", {}, [], {\"weight_map\": 1}]}}\r\n");
    check_loads(state, "./");
    ON_RANK_0(rename(INDEX, "diffusion_pytorch_model.safetensors.index.json") == 0);
    check_loads(state, ".");
}

RANK_TEST(checkpoint_models, load_from_the_hubs_cache_of_links, .ranks = {2}) {
    static const char *const names[][3] = {{FIRST, "../1", "snapshot/" FIRST},
                                           {SECOND, "../2", "snapshot/" SECOND},
                                           {INDEX, "../3", "snapshot/" INDEX}};
    training_state state = publish();
    ON_RANK_0(mkdir("snapshot", 0700) == 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        ON_RANK_0(rename(names[i][0], names[i][1] + 3) == 0 && !symlink(names[i][1], names[i][2]));
    check_loads(state, "snapshot");
    check_loads(state, "snapshot/" INDEX);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        ON_RANK_0(remove(names[i][2]) == 0);
}

/* "sub2" starts like the folder's name. */
RANK_TEST(checkpoint_models, a_linked_directory_must_stay_in_the_folder, .ranks = {2}) {
    training_state state = publish();
    ON_RANK_0(mkdir("sub", 0700) == 0 && mkdir("sub2", 0700) == 0);
    ON_RANK_0(!symlink("..", "sub/up") && !symlink("../sub2", "sub/next") && !symlink(".", "here"));
    write_text("sub/" INDEX, "{\"weight_map\":{\"a\":\"up/" FIRST "\"}}");
    BAD_FILE(load_state((training_state){state.tensors, 1}, "sub"), "up/" FIRST, "outside");
    write_text("sub/" INDEX, "{\"weight_map\":{\"a\":\"next/" FIRST "\"}}");
    BAD_FILE(load_state(state, "sub/" INDEX), "next/" FIRST, "outside");
    CHECK_STATE(state, 2);
    ON_RANK_0(rename(SECOND, "sub2/b") == 0);
    write_text(INDEX, "{\"weight_map\":{\"a\":\"here/" FIRST
                      "\",\"b\":\"sub/next/b\",\"c\":\"" FIRST "\"}}");
    check_loads(state, INDEX);
    check_loads(state, "here");
    ON_RANK_0(!remove("sub/up") && !remove("sub/next") && !remove("sub/" INDEX) &&
              !remove("sub2/b"));
}

RANK_TEST(checkpoint_models, a_folder_must_say_which_model_it_holds, .ranks = {2}) {
    training_state state = publish();
    ON_RANK_0(remove(INDEX) == 0);
    BAD_FILE(load_state(state, "."), "several", FIRST, SECOND);
    ON_RANK_0(remove(FIRST) == 0 && remove(SECOND) == 0);
    fill_state(state, 1);
    OK(save_state(state, "adapter_model.safetensors"));
    OK(save_state(state, "state.json"));
    write_text("._adapter_model.safetensors", "what macOS adds to an archive");
    check_loads(state, ".");
    check_loads(state, "state.json");
    ON_RANK_0(rename("state.json", "model.safetensors") == 0);
    write_text("adapter_model.safetensors", "");
    write_text(INDEX, "{" MAP "}");
    check_loads(state, ".");
}

RANK_TEST(checkpoint_models, a_bad_index_changes_nothing, .ranks = {2}) {
    static const char *const cases[][2] = {
        {"", "empty"},
        {"{" MAP, "expected ',' or '}'"},
        {"{" MAP "}{}", "only white space"},
        {"{\"architectures\":[\"GPT2\"]}", "no \"weight_map\""},
        {"{\"weight_map\":{}}", "no tensors"},
        {"{\r\n" MAP ",\r\n}", "expected a string in line 3"},
        {"{\"weight_map\":[]}", "expected '{'"},
        {"{\"weight_map\":{\"a\":1}}", "expected a string"},
        {"{" MAP "," MAP "}", "twice"},
        {"{\"weight_map\":{\"a\":\"" FIRST "\",\"a\":\"" SECOND "\"}}", "\"a\" comes twice"},
        {"{\"metadata\":nil," MAP "}", "expected a value"},
        {"{\"x\":[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "nested"},
        {"\xff\xfe{", "UTF-16"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
        {"{\"weight_map\":{\"a\":\"../" FIRST "\"}}", "outside"},
        {"{\"weight_map\":{\"a\":\"x/..\\/\\u002e./" FIRST "\"}}", "outside"},
        {"{\"weight_map\":{\"a\":\"/" FIRST "\"}}", "outside"},
        {"{\"weight_map\":{\"a\":\"\"}}", "no file"},
        {"{\"weight_map\":{\"a\":\".\"}}", "directory"},
        {"{\"weight_map\":{\"a\":\"" INDEX "\"}}", "not a safetensors file"},
        {"{\"weight_map\":{\"a\":\"" SECOND "\"}}", "lacks tensor \"a\""},
        {"{\"weight_map\":{\"a\":\"" FIRST "\",\"c\":\"" FIRST "\"}}", "\"b\" is missing"}};
    training_state state = publish();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        describe_case("%s", cases[i][0]);
        write_text(INDEX, cases[i][0]);
        BAD_FILE(load_state(state, i % 2 ? INDEX : "."), INDEX, cases[i][1]);
    }
    ON_RANK_0(truncate(INDEX, (off_t)1 << 36) == 0);
    BAD_FILE(load_state(state, INDEX), "limit", "32 MiB");
    CHECK_STATE(state, 2);
}

RANK_TEST(checkpoint_models, a_bad_later_file_changes_nothing, .ranks = {2}) {
    training_state state = publish();
    struct stat status;
    CHECK(stat(SECOND, &status) == 0);
    meet();
    ON_RANK_0(truncate(SECOND, status.st_size - 4) == 0);
    BAD_FILE(load_state(state, "."), SECOND, "truncated");
    ON_RANK_0(truncate(SECOND, status.st_size) == 0);
    BAD_FILE(load_state(state, "."), SECOND, "\"b\"", "checksum");
    ON_RANK_0(remove(SECOND) == 0);
    BAD_FILE(load_state(state, "."), SECOND, "no such file");
    BAD_FILE(load_state((training_state){state.tensors, 1}, "."), SECOND, "no such file");
    CHECK_STATE(state, 2);
}

RANK_TEST(checkpoint_models, may_have_more_files_than_the_soft_limit_on_descriptors, .ranks = {1}) {
    static char names[200][8], index[8192] = "{\"weight_map\":{";
    static int64_t values[COUNT_OF(names)];
    gradsync_tensor tensors[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char header[80];
        snprintf(names[i], sizeof *names, "%zu", i);
        uint64_t length = (uint64_t)snprintf(
            header, sizeof header,
            "{\"%zu\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[0,8]}}", i);
        FILE *file = fopen(names[i], "w");
        CHECK(file && fwrite(&length, 8, 1, file) && fputs(header, file) >= 0);
        CHECK(fwrite(&i, 8, 1, file) && fclose(file) == 0);
        snprintf(index + strlen(index), 32, "\"%zu\":\"%zu\"%s", i, i,
                 i + 1 < COUNT_OF(names) ? "," : "}}");
        tensors[i] = TENSOR(names[i], &values[i], 1, GRADSYNC_I64, .on_host = true);
    }
    write_text(INDEX, index);
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){150, limit.rlim_max}) == 0);
    OK(load_state((training_state){tensors, COUNT_OF(names)}, INDEX));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        CHECK_EQ(values[i], i);
}

/* ---- Widening -------------------------------------------------------------------------------- */

static double value_of(uint16_t bits, gradsync_dtype dtype) {
    int width = dtype == GRADSYNC_F16 ? 10 : 7, top = 0x7fff >> width;
    int exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
    double magnitude = exponent == top ? (fraction ? NAN : INFINITY)
                       : exponent      ? ldexp(fraction + (1 << width), exponent - top / 2 - width)
                                       : ldexp(fraction, 1 - top / 2 - width);
    return bits >> 15 ? -magnitude : magnitude;
}

static uint16_t bits_at(size_t index) {
    return (uint16_t)(index + index / 65536);
}

static void check_widened(gradsync_dtype narrow, gradsync_dtype wide, size_t count, bool sharded) {
    describe_case("%zu of %d into %d, sharded %d", count, narrow, wide, sharded);
    size_t run = sharded ? (count + (size_t)me.size - 1) / (size_t)me.size : count;
    size_t first = sharded ? run * (size_t)me.rank : 0;
    tensor own = new_filled(wide, first + run > count ? count - first : run, 1);
    uint8_t odd = 0;
    gradsync_tensor tensors[] = {TENSOR("odd", &odd, 1, GRADSYNC_U8, .on_host = true),
                                 TENSOR("w", own.data, count, wide, sharded)};
    OK(load_state((training_state){tensors, 2}, PATH));
    const double *got = get(own);
    for (size_t i = 0; i < own.count; i++) {
        double expected = value_of(bits_at(first + i), narrow);
        CHECK_THAT(isnan(expected) ? isnan(got[i])
                                   : got[i] == expected && !signbit(got[i]) == !signbit(expected),
                   "element %zu is %g, not %g", first + i, got[i], expected);
    }
    release_all();
}

/* The smallest count shares a batch, and the largest needs several. */
RANK_TEST(checkpoint_models, every_16_bit_value_is_widened_exactly, .ranks = {3}) {
    static uint16_t bits[600001];
    for (size_t i = 0; i < COUNT_OF(bits); i++)
        bits[i] = bits_at(i);
    const size_t counts[] = {7, 65536, COUNT_OF(bits)};
    for (gradsync_dtype narrow = GRADSYNC_F16; narrow <= GRADSYNC_BF16; narrow++) {
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            gradsync_tensor saved[] = {TENSOR("odd", bits, 1, GRADSYNC_U8, .on_host = true),
                                       TENSOR("w", bits, counts[i], narrow, .on_host = true)};
            OK(save_state((training_state){saved, 2}, PATH));
            check_widened(narrow, GRADSYNC_F32, counts[i], narrow == GRADSYNC_F16);
            check_widened(narrow, GRADSYNC_F64, counts[i], narrow == GRADSYNC_BF16);
        }
    }
}

RANK_TEST(checkpoint_models, nothing_else_is_converted, .ranks = {1}) {
    for (gradsync_dtype from = 0; from <= GRADSYNC_U8; from++) {
        int64_t value = 0;
        OK(save_state((training_state){&TENSOR("w", &value, 1, from, .on_host = true), 1}, PATH));
        for (gradsync_dtype to = 0; to <= GRADSYNC_U8; to++) {
            bool widens = (from == GRADSYNC_F16 || from == GRADSYNC_BF16) &&
                          (to == GRADSYNC_F32 || to == GRADSYNC_F64);
            CHECK_EQ(
                load_state((training_state){&TENSOR("w", &value, 1, to, .on_host = true), 1}, PATH),
                from == to || widens ? GRADSYNC_OK : GRADSYNC_ERR_FILE);
        }
    }
}

/* ---- Loads that could mislead ---------------------------------------------------------------- */

RANK_TEST(checkpoint_models, two_names_for_one_buffer_need_equal_values, .ranks = {2}) {
    tensor tied = new_filled(GRADSYNC_F32, 9, 1), other = new_filled(GRADSYNC_F32, 9, 2);
    gradsync_tensor tensors[] = {TENSOR("embedding", tied.data, 9), TENSOR("other", other.data, 9),
                                 TENSOR("head", tied.data, 9)};
    training_state state = {tensors, 3};
    OK(save_state(state, PATH));
    fill(tied, 3);
    OK(load_state(state, PATH));
    CHECK_ALL(tied, 1);
    fill(tied, 3);
    tensors[1].data = tied.data;
    BAD_FILE(load_state(state, PATH), "\"other\"", "same memory");
    CHECK_ALL(tied, 3);
}

static _Atomic int reads;

static ssize_t slow_pread(int file, void *bytes, size_t count, off_t at) {
    if (++reads == *(const int *)me.input)
        sleep_for(0.3);
    return pread(file, bytes, count, at);
}

static bool has_read_enough(void *context) {
    (void)context;
    return reads >= *(const int *)me.input;
}

/* Two reads of the header and two of the tensors come before the second pass. */
static void interrupt_load(void) {
    me.config.interrupted = has_read_enough;
    OK(join());
    const gradsync_tensor tensors[] = {TENSOR("a", .count = 40000), TENSOR("b", .count = 40000)};
    training_state state = new_state(tensors, 2, 1);
    OK(save_state(state, PATH));
    fill_state(state, 2);
    replace_import("pread", (void (*)(void))slow_pread);
    FAILS(load_state(state, PATH), GRADSYNC_ERR_ABORTED, "interrupt");
    bool has_begun = *(const int *)me.input > 4;
    CHECK_EQ(strstr(gradsync_last_error(), "partly loaded") != NULL, has_begun);
    if (!has_begun)
        CHECK_STATE(state, 2);
    FAILS(save_state(state, PATH), GRADSYNC_ERR_ABORTED, "interrupt");
}

Test(checkpoint_models, an_interrupted_load_says_whether_it_has_changed_the_tensors) {
    for (int call = 3; call <= 5; call += 2)
        pass_job((job){.run = interrupt_load, .ranks = {1}, .input = &call, .joins_itself = true});
}
