#!/usr/bin/env bash
# Plants one include at a time in a small tree, and expects the layer check to name it.
set -euo pipefail
check=$(realpath "$(dirname "$0")/../scripts/check_layers.py")
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT

mkdir -p src/{base,net,rules,cli/run,cli/plan,unlisted} cuda tests
touch src/{base/a,base/b,net/c,rules/d,cli/run/e}.h tests/f.h
echo '#include "base/b.h"' >src/base/a.c
echo '#include "base/a.h"' >src/net/c.c
python3 "$check" .

# usage: expect_refusal FILE INCLUDE MESSAGE
expect_refusal() {
    local output
    echo "#include $2" >"$1"
    if output=$(python3 "$check" . 2>&1) || [[ $output != *"$3"* ]]; then
        echo "$2 in $1: expected a failure with '$3', got '$output'" >&2
        exit 1
    fi
    rm "$1"
}

expect_refusal src/base/up.c '"net/c.h"' "src/base/up.c: includes src/net/c.h"
expect_refusal src/base/up.c '"../net/c.h"' "src/base/up.c: includes src/net/c.h"
expect_refusal src/net/beside.c '"rules/d.h"' "not in or below src/net"
expect_refusal cuda/kernel.cu '"net/c.h"' "not in or below cuda"
expect_refusal src/cli/plan/beside.c '"cli/run/e.h"' "not in or below src/cli/plan"
expect_refusal src/cli/main.c '<f.h>' "includes tests/f.h"
expect_refusal src/base/lost.c '"nowhere.h"' "cannot find nowhere.h"
expect_refusal src/unlisted/new.c '"base/a.h"' "src/unlisted is not among the layers"
