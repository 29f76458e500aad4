#include "shell.h"

#include "base/portable.h"
#include "cli/layout/layout.h"

#include <stdio.h>

/* "name count/rows ..." in ready order, or the error. */
static const char *summary_of_bytes(const void *bytes, size_t size) {
    static char text[4096];
    cli_layout layout;
    if (!cli_layout_parse("f", bytes, size, &layout))
        return gradsync_last_error();
    size_t length = 0;
    for (size_t i = 0; i < layout.num_tensors; i++) {
        const cli_tensor *tensor = &layout.tensors[i];
        length += (size_t)snprintf(text + length, sizeof text - length, "%s%s %zu/%zu",
                                   i ? " " : "", tensor->name, tensor->count, tensor->rows);
    }
    cli_layout_free(&layout);
    return text;
}

static const char *summary(const char *text) {
    return summary_of_bytes(text, strlen(text));
}

static const char *const same_tables[] = {
    "name\tshape\tready\nw\t64x3\t1\nb\t64\t0\n",
    "name,shape,ready\r\nw,64x3,1\r\nb,64,0",
    "name;shape;ready\rw;64X3;7\rb;64;2\r",
    "\xef\xbb\xbfNAME,Shape,READY\nw,[64, 3],1\nb,(64,),0\n",
    "Name and shape of my tensors\n\nsep=,\nname,shape\n\nw,64x3\n,,\n# bias\nb,64\n\n",
    "\"ready\",\"shape\",\"name\"\n\"0\",\"(64,)\",\"b\"\n\"1\",\"64, 3\",\"w\"\n",
    ",name,shape,note,\n0,w,\"torch.Size([64, 3])\",\"a \"\"b\"\", c\",\n1,b,torch.Size([64]),:(\n",
    " name ; shape \n w ;\xc2\xa0 64 \xc3\x97 3 \n b ; 64.0 \n",
    "name   shape    ready\nw      [64  3]  1.0\nb      [ 64 ]   0\n",
    "| name | shape |\n|---|:--|\n| w | 64*3 |\n| b | 64 |\n",
    "name,shape,ready\nw,64x3,1.200e+01\nb,64,3E+00\n",
    "# name,shape\nw,64x3\nname,shape\nb,64\n",
};

Test(layout, every_spelling_gives_the_same_tensors) {
    for (size_t i = 0; i < sizeof same_tables / sizeof *same_tables; i++) {
        const char *read = summary(same_tables[i]);
        cr_assert_str_eq(read, "b 64/0 w 192/64", "table %zu: %s", i, read);
    }
}

Test(layout, utf16_is_read_in_both_byte_orders) {
    const uint16_t text[] = u"\ufeffname\tshape\r\n\u00e9\u4e2d\t2\u00d73\r\n";
    uint16_t swapped[sizeof text / 2];
    for (size_t i = 0; i < sizeof text / 2; i++)
        swapped[i] = __builtin_bswap16(text[i]);
    cr_assert_str_eq(summary_of_bytes(text, sizeof text - 2), "\u00e9\u4e2d 6/2");
    cr_assert_str_eq(summary_of_bytes(swapped, sizeof text - 2), "\u00e9\u4e2d 6/2");
}

Test(layout, utf16_with_surrogates_or_a_cut_end_is_read) {
    const uint16_t text[] = u"\ufeffname,shape\n\U0001f600,2\na\xd800z\xdc00,3\n";
    cr_assert_str_eq(summary_of_bytes(text, sizeof text - 2), "a?z? 3/0 \U0001f600 2/0");
    cr_assert_str_eq(summary_of_bytes(text, sizeof text - 3), "a?z? 3/0 \U0001f600 2/0");
    assert_contains(summary_of_bytes(text, sizeof text), "not a text file");
}

Test(layout, scalars_empty_tensors_and_odd_names) {
    cr_assert_str_eq(summary("name,shape\na,()\nb,0x768\nc[0],[]\n\x1b[2J,1"),
                     "?[2J 1/0 c[0] 1/0 b 0/0 a 1/0");
}

Test(layout, a_dtype_column_is_read_and_other_columns_are_noted) {
    const char *text = "name,order,shape,dtype\na,0,4,torch.bfloat16\nb,1,4,F64\n";
    cli_layout layout;
    cr_assert(cli_layout_parse("f", text, strlen(text), &layout));
    cr_assert_eq(layout.tensors[1].dtype, GRADSYNC_BF16);
    cr_assert_eq(cli_layout_bytes(&layout), 40);
    cr_assert_str_eq(layout.ignored_columns, "'order'");
    cli_layout_free(&layout);
}

Test(layout, what_is_ambiguous_or_wrong_is_refused_with_its_line) {
    static const char *const cases[][2] = {
        {"", "f: no line is a header"},
        {"w,64x3\n", "f: no line is a header"},
        {"name,shape\n", "no tensors"},
        {"name,shape,Shape\n", "line 1: two columns could be the shape"},
        {"name;shape\n\nw;1,024\n", "line 3: the shape '1,024' is ambiguous"},
        {"name;shape\r\nw;1.000\r\n", "line 2: the shape '1.000' is ambiguous"},
        {"name;shape\nw;1 024\n", "ambiguous"},
        {"name;shape\nw;[1,024]\n", "ambiguous"},
        {"name,shape\nw,64,3\n", "line 2: the row has 3 fields but the header 2"},
        {"name,shape\nw,64x\n", "cannot read the shape '64x'"},
        {"name,shape\nw,-1x3\n", "cannot read the shape"},
        {"name;shape\nw;[64, 3\n", "cannot read the shape"},
        {"name,shape\nw,1e3\n", "cannot read the shape"},
        {"name,shape\nw,99999999999999999999999\n", "more than 2^48"},
        {"name,shape\nw,4294967296x4294967296\n", "more than 2^48"},
        {"name,shape\nw\n", "line 2: the row has nothing in the column 'shape'"},
        {"name,shape,ready\na,1,0\nb,1,\n", "line 3: the row has nothing in the column 'ready'"},
        {"name,shape,ready\na,1,0.5\n", "not '0.5'"},
        {"name,shape,ready\na,1,4\nb,1,4\n", "line 3: line 2 is also ready at position 4"},
        {"name,shape\na,1\nb,1\na,2\n", "line 4: 'a' is also on line 2"},
        {"name,shape\na,1\nTotal,1\n", "line 3: 'Total' may be"},
        {"name,shape\n\"a,1\n", "line 2: a quotation mark is not closed"},
        {"name,shape,dtype\na,1,int8\n", "not 'int8'"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_contains(summary(cases[i][0]), cases[i][1]);
    assert_contains(summary_of_bytes("PK\3\4\0\0", 6), "not a text file");
}

Test(layout, damaged_tables_give_tensors_or_a_message) {
    const size_t tables = sizeof same_tables / sizeof *same_tables;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        char text[256];
        size_t size = (size_t)snprintf(text, sizeof text, "%s", same_tables[seed % tables]);
        for (uint64_t i = 0; i < 3; i++)
            text[gs_mix(seed, i) % size] = "\",;\t\n\r[(])x0 .#\xff"[gs_mix(seed, i + 3) % 16];
        const char *read = summary_of_bytes(text, size - gs_mix(seed, 9) % 4);
        cr_assert(strchr(read, '/') || strstr(read, "f: ") || strstr(read, "f, line "));
    }
}

Test(layout, shipped_models_have_their_published_sizes) {
    static const struct {
        const char *typed;
        size_t tensors, parameters;
    } models[] = {{"ResNet-50", 161, 25557032}, {"densenet201", 604, 20013928},
                  {"mobilenet", 174, 5483032},  {"bert_base", 199, 109482240},
                  {"GPT-2", 148, 124439808},    {"llama3-8b", 291, 8030261248}};
    for (size_t i = 0; i < sizeof models / sizeof *models; i++) {
        cli_layout layout;
        cr_assert(cli_layout_load(models[i].typed, &layout), "%s", gradsync_last_error());
        cr_assert_eq(layout.num_tensors, models[i].tensors);
        cr_assert_eq(cli_layout_bytes(&layout), 4 * models[i].parameters);
        cli_layout_free(&layout);
    }
    cr_assert_not(cli_layout_load("resnet18", &(cli_layout){0}));
    assert_contains(gradsync_last_error(), "the shipped layouts are bert_base, ");
}

/* The file ends with its header, so a reader that wanted the data would fail. */
static void write_header(const char *path, const char *json) {
    uint64_t length = strlen(json);
    FILE *file = fopen(path, "wb");
    cr_assert(file && fwrite(&length, sizeof length, 1, file) == 1 && fputs(json, file) >= 0);
    cr_assert_eq(fclose(file), 0);
}

#define ENTRY(name, dtype, shape, range)                                                           \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" range "}"

Test(layout, a_safetensors_header_gives_its_floating_point_tensors, .init = shell_enter,
     .fini = shell_leave) {
    static const char weight[] = ENTRY("w\\u001b", "BF16", "[64,3]", "[9,393]"),
                      steps[] = ENTRY("steps", "I64", "[]", "[0,8]"),
                      mask[] = ENTRY("mask", "BOOL", "[1]", "[8,9]"),
                      bias[] = ENTRY("b", "F32", "[64]", "[393,649]");
    char json[512];
    snprintf(json, sizeof json, "{%s,%s,%s,%s}", weight, steps, mask, bias);
    write_header("m.safetensors", json);
    cli_layout layout;
    cr_assert(cli_layout_load("m.safetensors", &layout), "%s", gradsync_last_error());
    const cli_tensor *b = &layout.tensors[0], *w = &layout.tensors[1];
    cr_assert(layout.num_tensors == 2 && strcmp(b->name, "b") == 0 && strcmp(w->name, "w?") == 0);
    cr_assert(b->count == 64 && b->rows == 0 && b->dtype == GRADSYNC_F32);
    cr_assert(w->count == 192 && w->rows == 64 && w->dtype == GRADSYNC_BF16);
    cli_layout_free(&layout);
    outcome result = shell("cat m.safetensors | gradsync plan -");
    assert_status(result, 0);
    assert_contains(result.out, "2 tensors");
    result = shell("gradsync bench m.safetensors --memory host");
    assert_status(result, 0);
    assert_contains(result.out, "2 tensors");
}

Test(layout, a_bad_safetensors_file_is_refused, .init = shell_enter, .fini = shell_leave) {
    write_header("i.safetensors", "{" ENTRY("i", "U8", "[1]", "[0,1]") "}");
    write_header("q.safetensors", "{" ENTRY("q", "C64", "[1]", "[0,8]") "}");
    write_file("lfs.safetensors", "version 1\noid sha256:0\n");
    assert_refused("gradsync plan i.safetensors", 2, "no floating-point tensors");
    assert_refused("gradsync plan q.safetensors", 2, "\"q\" has dtype C64");
    assert_refused("gradsync plan lfs.safetensors", 2, "Git LFS");
    assert_refused("head -c 20 q.safetensors | gradsync plan -", 2, "truncated");
}

Test(layout, quantised_tensors_have_bf16_gradients, .init = shell_enter, .fini = shell_leave) {
    write_header("q.safetensors", "{" ENTRY("w", "F8_E4M3", "[4,8]", "[0,32]") "," ENTRY(
                                      "scales", "F8_E8M0", "[1]", "[32,33]") "}");
    cli_layout layout;
    cr_assert(cli_layout_load("q.safetensors", &layout), "%s", gradsync_last_error());
    cr_assert(layout.num_tensors == 1 && cli_layout_bytes(&layout) == 64);
    cli_layout_free(&layout);
    outcome result = shell("gradsync plan q.safetensors");
    assert_status(result, 0);
    assert_contains(result.err, "BF16");
}

Test(layout, a_model_in_several_files_is_planned_whole, .init = shell_enter, .fini = shell_leave) {
    assert_status(shell("mkdir gpt2 bert"), 0);
    write_header("gpt2/m-00001-of-00002.safetensors",
                 "{" ENTRY("z", "F32", "[2]", "[0,8]") "," ENTRY("a", "F32", "[1]", "[8,12]") "}");
    write_header("gpt2/m-00002-of-00002.safetensors",
                 "{" ENTRY("z", "F32", "[2]", "[0,8]") "," ENTRY("b", "F16", "[3]", "[8,14]") "}");
    write_file("gpt2/model.safetensors.index.json",
               "{\"weight_map\":{\"b\":\"m-00002-of-00002.safetensors\","
               "\"a\":\"m-00001-of-00002.safetensors\",\"z\":\"m-00001-of-00002.safetensors\"}}");
    static const char *const paths[] = {"gpt2", "gpt2/model.safetensors.index.json"};
    cli_layout layout;
    for (size_t i = 0; i < 2; i++) {
        cr_assert(cli_layout_load(paths[i], &layout), "%s", gradsync_last_error());
        cr_assert_eq(layout.num_tensors, 3);
        for (size_t id = 0; id < 3; id++)
            cr_assert_eq(*layout.tensors[id].name, "baz"[id]);
        cli_layout_free(&layout);
    }
    assert_contains(shell("gradsync plan bert").out, "199 tensors");
    assert_contains(shell("gradsync plan gpt2/m-00001*").err, "one of a model's several files");
    assert_refused("rm gpt2/m-00002*; gradsync plan gpt2", 2, "m-00002-of-00002.safetensors");
    assert_refused("mkdir empty; gradsync plan empty", 2, "directory without");
}
