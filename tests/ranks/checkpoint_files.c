/* Checkpoint files: what comes back from them, and what is refused. */
#include "checkpoint_fixture.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

TestSuite(checkpoint_files, .init = enter_directory, .fini = remove_directory);

enum {
    SMALL = 11,
    LARGE = 1100000 /* several batches for a tensor, and for a shard of F64 on two ranks */
};

#define BAD_FILE(call, ...) (FAILS(call, GRADSYNC_ERR_FILE, __VA_ARGS__), SAME_ERROR_ON_ALL_RANKS())

static void save_mixed(void) {
    training_state state = mixed_state(*(const size_t *)me.input, 1);
    OK(save_state(state, me.rank == 0 ? PATH : NULL));
    CHECK_STATE(state, 1);
}

static void load_mixed(void) {
    training_state state = mixed_state(*(const size_t *)me.input, 2);
    OK(load_state(state, me.rank == 0 ? PATH : "no such file"));
    CHECK_STATE(state, 1);
}

Test(checkpoint_files, load_on_any_number_of_ranks_and_either_backend) {
    const size_t small = SMALL, large = LARGE;
    pass_job((job){.run = save_mixed, .ranks = {3}, .input = &small});
    pass_job((job){.run = load_mixed, .ranks = {1, 4}, .input = &small});
    pass_job((job){.run = save_mixed, .ranks = {2}, .input = &large});
    pass_job((job){.run = load_mixed, .ranks = {3}, .input = &large});
    pass_job((job){.run = load_mixed, .ranks = {1}, .input = &large, .memory = host_memory});
    pass_job((job){.run = save_mixed, .ranks = {1}, .input = &large, .memory = host_memory});
    pass_job((job){.run = load_mixed, .ranks = {2}, .input = &large});
    cr_assert_eq(files_in_directory(), 1);
}

static void save_and_load(void) {
    training_state state = mixed_state(100000, 1);
    OK(save_state(state, PATH));
    fill_state(state, 2);
    OK(load_state(state, PATH));
    CHECK_STATE(state, 1);
}

Test(checkpoint_files, serve_ranks_that_are_threads) {
    pass_job((job){.run = save_and_load, .ranks = {2}, .threads = true});
}

RANK_TEST(checkpoint_files, hold_more_small_tensors_than_a_batch, .ranks = {2}) {
    static char names[300][8];
    gradsync_tensor *tensors = scratch(COUNT_OF(names), sizeof *tensors);
    for (size_t id = 0; id < COUNT_OF(names); id++) {
        snprintf(names[id], sizeof *names, "%zu", id);
        tensors[id] = TENSOR(names[id], .count = id < 100 ? 60001 : id, GRADSYNC_U8,
                             .sharded = id % 3, .on_host = id % 8);
    }
    training_state state = new_state(tensors, COUNT_OF(names), 1);
    OK(save_state(state, PATH));
    fill_state(state, 2);
    OK(load_state(state, PATH));
    CHECK_STATE(state, 1);
}

RANK_TEST(checkpoint_files, come_after_the_work_on_the_stream, .ranks = {1, 2}) {
    tensor layer = new_filled(GRADSYNC_F32, 9, 1), newer = new_filled(GRADSYNC_F32, 9, 2);
    training_state state = {&TENSOR("w", layer.data, layer.count), 1};
    me.memory->delay(me.stream);
    copy_tensor(layer, newer, me.stream);
    OK(save_state(state, PATH));
    fill(newer, 3);
    me.memory->delay(me.stream);
    copy_tensor(layer, newer, me.stream);
    OK(load_state(state, PATH));
    CHECK_ALL(layer, 2);
}

/* The file holds mixed_state(SMALL, 1). Never replace it: add one for each new version. */
RANK_TEST(checkpoint_files, of_the_first_version_still_load, .ranks = {1, 2}) {
    training_state state = mixed_state(SMALL, 2);
    OK(load_state(state, DATA_DIRECTORY "/checkpoint-v1.safetensors"));
    CHECK_STATE(state, 1);
}

RANK_TEST(checkpoint_files, of_other_programs_load_in_part, .ranks = {2}) {
    static const char json[] =
        "{\"mask\":{\"dtype\":\"BOOL\",\"shape\":[1],\"data_offsets\":[0,1]},"
        "\"w\":{\"dtype\":\"F32\",\"shape\":[1,3],\"data_offsets\":[1,13]}}";
    if (me.rank == 0) {
        FILE *file = fopen(PATH, "wb");
        CHECK(file && fwrite(&(uint64_t){sizeof json - 1}, 8, 1, file) && fputs(json, file) >= 0);
        CHECK(fputc(1, file) == 1 && fwrite((float[]){4, 5, 6}, 12, 1, file) && !fclose(file));
    }
    tensor layer = new_filled(GRADSYNC_F32, 3, 0);
    OK(gradsync_checkpoint_load(me.group, PATH, &TENSOR("w", layer.data, 3), 1, me.stream));
    CHECK_VALUES(layer, ((double[]){4, 5, 6}), 0);
    OK(gradsync_checkpoint_load(me.group, PATH, NULL, 0, me.stream));
    OK(gradsync_checkpoint_save(me.group, PATH, NULL, 0, me.stream));
    BAD_FILE(load_state((training_state){&TENSOR("w", layer.data, 3), 1}, PATH), "missing");
}

/* ---- Refusals -------------------------------------------------------------------------------- */

RANK_TEST(checkpoint_files, that_do_not_match_change_nothing, .ranks = {2}) {
    training_state state = mixed_state(SMALL, 1);
    OK(save_state(state, PATH));
    fill_state(state, 2);
    gradsync_tensor *weight = &state.tensors[1], right = *weight;
    weight->name = "wait";
    BAD_FILE(load_state(state, PATH), PATH, "\"wait\"", "missing");
    *weight = TENSOR("weight", right.data, 14, GRADSYNC_BF16);
    BAD_FILE(load_state(state, PATH), "\"weight\"", "15 in the file", "14 in the call");
    *weight = TENSOR("weight", right.data, 15, GRADSYNC_F16);
    BAD_FILE(load_state(state, PATH), "\"weight\"", "BF16", " F16");
    *weight = right;
    weight->shape = (size_t[]){5, 3};
    BAD_FILE(load_state(state, PATH), "\"weight\"", "[3,5]", "[5,3]");
    CHECK_STATE(state, 2);
    *weight = right;
    OK(load_state(state, PATH));
    CHECK_STATE(state, 1);
}

static off_t file_size(void) {
    struct stat status;
    CHECK(stat(PATH, &status) == 0);
    return status.st_size;
}

static void flip(off_t at, int bits) {
    int file = open(PATH, O_RDWR);
    char byte;
    CHECK(file >= 0 && pread(file, &byte, 1, at) == 1);
    byte = (char)(byte ^ bits);
    CHECK(pwrite(file, &byte, 1, at) == 1 && close(file) == 0);
}

RANK_TEST(checkpoint_files, that_are_damaged_change_nothing, .ranks = {2}) {
    training_state state = mixed_state(LARGE / 2, 1);
    OK(save_state(state, PATH));
    fill_state(state, 2);
    off_t size = file_size();
    const off_t places[] = {size - 1, 3000000};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (me.rank == 0)
            flip(places[i], 1);
        BAD_FILE(load_state(state, PATH), i ? "\"large shards\"" : "\"bytes\"", "checksum");
        if (me.rank == 0)
            flip(places[i], 1);
    }
    CHECK(me.rank > 0 || truncate(PATH, size + 1) == 0);
    BAD_FILE(load_state(state, PATH), "padded");
    CHECK(me.rank > 0 || truncate(PATH, 3000000) == 0);
    BAD_FILE(load_state(state, PATH), "truncated", "\"large shards\"");
    for (off_t length = 100; length >= 0; length -= 50) {
        CHECK(me.rank > 0 || truncate(PATH, length) == 0);
        BAD_FILE(load_state(state, PATH), "truncated");
    }
    CHECK_STATE(state, 2);
}

RANK_TEST(checkpoint_files, never_give_wrong_values_after_a_flipped_bit, .ranks = {1}) {
    const gradsync_tensor tensors[] = {TENSOR("a", .count = 3), TENSOR("c", .count = 3)};
    training_state state = new_state(tensors, 2, 1);
    bool met_version = false;
    OK(save_state(state, PATH));
    for (off_t at = 0, size = file_size(); at < size; at++) {
        describe_case("byte %d", (int)at);
        fill_state(state, 2);
        flip(at, 2);
        gradsync_status status = load_state(state, PATH);
        flip(at, 2);
        CHECK(status == GRADSYNC_ERR_FILE || (status == GRADSYNC_OK && at < size - 24));
        CHECK_STATE(state, status == GRADSYNC_OK ? 1 : 2);
        met_version |= status != GRADSYNC_OK && strstr(gradsync_last_error(), "version \"3\"");
    }
    CHECK(met_version);
}

RANK_TEST(checkpoint_files, need_a_path_for_a_regular_file, .ranks = {2}) {
    training_state state = mixed_state(SMALL, 1);
    CHECK(me.rank > 0 || (mkfifo("pipe", 0600) == 0 && mkdir("directory", 0700) == 0));
    for (int saving = 0; saving < 2; saving++) {
        gradsync_status (*call)(training_state, const char *) = saving ? save_state : load_state;
        BAD_FILE(call(state, "nowhere/x"), "nowhere/x", "no such file");
        BAD_FILE(call(state, "pipe"), "not a regular file");
        BAD_FILE(call(state, "directory"), "is a directory");
        BAD_FILE(call(state, "directory/"), "is a directory");
        BAD_ARGUMENT(call(state, ""), "path");
        BAD_ARGUMENT(call(state, NULL), "path");
    }
    OK(save_state(state, "directory/../" PATH));
    CHECK(me.rank > 0 || chmod(PATH, 0660) == 0);
    OK(save_state(state, PATH));
    struct stat status;
    CHECK(stat(PATH, &status) == 0 && (status.st_mode & 0777) == 0660);
    CHECK_EQ(files_in_directory(), 3);
}

RANK_TEST(checkpoint_files, refuse_bad_tensors, .ranks = {1}) {
    char *data = allocate(64), *long_name = memset(scratch(1026, 1), 'n', 1025);
    const struct {
        gradsync_tensor tensor;
        const char *words;
    } cases[] = {
        {TENSOR(NULL, data, 1), "name of tensor 1"},
        {TENSOR(long_name, data, 1), "1024"},
        {TENSOR("first", data, 1), "two tensors"},
        {TENSOR("caf\xe9", data, 1), "UTF-8"},
        {TENSOR("__metadata__", data, 1), "reserved"},
        {TENSOR("t", NULL, 1), "NULL"},
        {TENSOR("t", data + 1, 1), "aligned"},
        {TENSOR("t", data, 1, (gradsync_dtype)99), "dtype"},
        {TENSOR("t", data, SIZE_MAX / 4), "memory can hold"},
        {TENSOR("t", data, 5, .shape = (size_t[]){2, 3}, 2), "[2,3]"},
        {TENSOR("t", data, 6, .num_dimensions = 2), "shape is NULL"},
        {TENSOR("t", data, 1, .shape = scratch(33, sizeof(size_t)), 33), "32"},
    };
    gradsync_tensor pair[2] = {TENSOR("first", data, 1)};
    training_state state = {pair, 2};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair[1] = cases[i].tensor;
        BAD_ARGUMENT(save_state(state, PATH), cases[i].words);
        BAD_ARGUMENT(load_state(state, PATH), cases[i].words);
    }
    if (!on_host()) {
        pair[1] = TENSOR("t", data, 1, .on_host = true);
        BAD_ARGUMENT(save_state(state, PATH), "\"t\"", "on_host");
        pair[1] = TENSOR("t", long_name, 1);
        BAD_ARGUMENT(save_state(state, PATH), "\"t\"", "host memory");
    }
    pair[0].struct_size = 0;
    BAD_ARGUMENT(save_state(state, PATH), "struct_size");
    BAD_ARGUMENT(save_state((training_state){NULL, 1}, PATH), "tensors is NULL");
    BAD_ARGUMENT(save_state((training_state){pair, 100001}, PATH), "100000");
    BAD_ARGUMENT(gradsync_checkpoint_save(NULL, PATH, NULL, 0, NULL), "group is NULL");
    CHECK_EQ(files_in_directory(), 0);
}

RANK_TEST(checkpoint_files, take_the_structs_of_older_and_newer_programs, .ranks = {1}) {
    tensor a = new_filled(GRADSYNC_F32, 2, 1), b = new_filled(GRADSYNC_F32, 3, 2);
    struct {
        gradsync_tensor known;
        size_t unknown;
    } newer[] = {{{sizeof *newer, "a", a.data, .count = 2}, 0}, {{0, "b", b.data, .count = 3}, 1}};
    UNSUPPORTED(gradsync_checkpoint_save(me.group, PATH, &newer->known, 2, me.stream), "field");
    newer[1].unknown = 0;
    OK(gradsync_checkpoint_save(me.group, PATH, &newer->known, 2, me.stream));
    struct {
        size_t struct_size;
        const char *name;
        void *data;
        size_t count;
    } older[] = {{sizeof *older, "b", b.data, 3}, {0, "a", a.data, 2}};
    fill(a, 0);
    OK(gradsync_checkpoint_load(me.group, PATH, (void *)older, 2, me.stream));
    CHECK_ALL(a, 1);
}

RANK_TEST(checkpoint_files, need_the_ranks_to_agree, .ranks = {2}, .variants = 2) {
    training_state state = mixed_state(SMALL, 1);
    state.tensors[4].sharded = me.rank == 1;
    if (me.variant == 0)
        FAILS(save_state(state, PATH), GRADSYNC_ERR_MISMATCH, "\"large\"", "sharded", "rank 1");
    else
        FAILS((me.rank ? load_state : save_state)(state, PATH), GRADSYNC_ERR_MISMATCH,
              "checkpoint_save", "checkpoint_load");
    CHECK_EQ(files_in_directory(), 0);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static double peak_mib(void) {
    struct rusage used;
    CHECK(getrusage(RUSAGE_SELF, &used) == 0);
    return (double)used.ru_maxrss / 1024;
}

/* A sanitizer keeps freed memory and has shadow memory, so that the peak would say nothing. */
static void check_extra_memory(training_state state) {
    double before = peak_mib();
    OK(save_state(state, PATH));
    OK(load_state(state, PATH));
    if (!is_loaded("san.so"))
        CHECK_AT_MOST(peak_mib() - before, 64);
}

RANK_TEST(checkpoint_files, need_little_memory_for_a_large_tensor, .ranks = {2}) {
    const size_t shard = (size_t)72 << 20;
    char *data = allocate(shard), *ones = memset(scratch(1, 1 << 20), 1, 1 << 20);
    for (size_t at = 0; at < shard; at += 1 << 20)
        me.memory->upload(data + at, ones, 1 << 20, me.stream);
    check_extra_memory((training_state){&TENSOR("t", data, 2 * shard, GRADSYNC_U8, true), 1});
}

RANK_TEST(checkpoint_files, need_little_memory_for_the_largest_header, .ranks = {1}) {
    enum {
        COUNT = 100000,
        FITS = 42,
        ROOM = 64
    };
    training_state state = {scratch(COUNT, sizeof(gradsync_tensor)), COUNT};
    char *names = scratch(COUNT, ROOM);
    for (size_t id = 0; id < COUNT; id++) {
        snprintf(names + id * ROOM, ROOM, "%-*zu", ROOM - 1, id);
        names[id * ROOM + FITS] = '\0';
        state.tensors[id] = TENSOR(.name = names + id * ROOM);
    }
    check_extra_memory(state);
    CHECK(file_size() > 15 << 20);
    for (size_t id = 0; id < COUNT; id++)
        names[id * ROOM + FITS] = ' ';
    BAD_ARGUMENT(save_state(state, PATH), "16 MiB");
}
