#!/usr/bin/env bash
# usage: package.sh TEST
# Uses the build as an outside project would, in a temporary directory. CMakeLists.txt sets
# SOURCE, BUILD, VERSION, LIBDIR, CC, HAS_CUDA, CUDA_ROOT and NCCL_HINTS.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp -r "$SOURCE/tests/package/consumer" .

# usage: expect WHAT EXPECTED ACTUAL
expect() {
    diff <(echo "$2") <(echo "$3") >difference && return
    echo "unexpected $1 (< expected, > found):"
    cat difference
    exit 1
}

skip_without() {
    command -v "$1" >/dev/null && return
    echo "skipped: $1 is not installed"
    exit 77
}

# Every test of an installation uses it away from where it was installed.
install_and_move() {
    cmake --install "$BUILD" --prefix "$scratch/first" >/dev/null
    mv first prefix
}

# usage: run_two_ranks COMMAND PROGRAM
run_two_ranks() {
    "$1" run -n 2 -- "$2" >output
    expect averages $'rank 0 of 2: 0.5 8\nrank 1 of 2: 0.5 8' "$(sort output)"
}

use_with_cmake() {
    cmake -S consumer -B consumer/build "$@"
    cmake --build consumer/build --parallel 2
    run_two_ranks "$(cat consumer/build/command_path)" consumer/build/consumer
}

# usage: use_gpus COMMAND
use_gpus() {
    LD_LIBRARY_PATH=$BUILD/gpusim "$1" run -n 2 -- "$1" check --memory cuda >output
    expect "outcome on gpusim" "OK: 2 ranks, CUDA memory" "$(tail -n 1 output)"
}

use_prefix() {
    use_with_cmake -DCMAKE_PREFIX_PATH="$1"
    expect command "$1/bin/gradsync" "$(cat consumer/build/command_path)"
    [[ $HAS_CUDA == OFF ]] || use_gpus "$1/bin/gradsync"
}

dynamic_entries() {
    objdump -p "$2" | awk -v tag="$1" '$1 == tag { print $2 }'
}

test_installed_files() {
    install_and_move
    local module=$LIBDIR/libgradsync_cuda.so
    [[ $HAS_CUDA == ON ]] || module=
    expect files "$(sort <<END | grep .
$module
bin/gradsync
include/gradsync/gradsync.h
include/gradsync/libtorch.h
$LIBDIR/cmake/gradsync/gradsyncConfig.cmake
$LIBDIR/cmake/gradsync/gradsyncConfigVersion.cmake
$LIBDIR/cmake/gradsync/gradsyncTargets.cmake
$LIBDIR/libgradsync.so
$LIBDIR/libgradsync.so.0
$LIBDIR/libgradsync.so.$VERSION
$LIBDIR/pkgconfig/gradsync.pc
share/doc/gradsync/LICENSE
END
    )" "$(find prefix ! -type d ! -name 'gradsyncTargets-*.cmake' -printf '%P\n' | sort)"
    expect soname libgradsync.so.0 "$(dynamic_entries SONAME "prefix/$LIBDIR/libgradsync.so")"
    expect "paths of the build" "" "$(grep -rIlF -e "$SOURCE" -e "$BUILD" -e "$scratch" prefix)"
}

test_exported_symbols() {
    local declared exported
    declared=$("$CC" -E -P "$SOURCE/include/gradsync/gradsync.h" | grep -o 'gradsync_[a-z0-9_]*(' |
               tr -d '(' | sort)
    nm -D --defined-only "$BUILD/libgradsync.so" | awk '$2 != "A" { print $3 }' |
        grep -v '^__wrap_gs_.*@GRADSYNC_PRIVATE_' >symbols
    exported=$(sed 's/@.*//' symbols | sort -u)
    expect exports "$declared" "$exported"
    expect "symbols without a version" "" "$(grep -v '@GRADSYNC_[0-9]' symbols)"
}

test_dependencies() {
    install_and_move
    local file allowed='^(lib(c|m|dl|rt|pthread)\.so|ld-linux)'
    allowed+='|^libgradsync\.so\.0$'
    for file in "prefix/$LIBDIR/libgradsync.so" prefix/bin/gradsync; do
        expect "needs of $file" "" "$(dynamic_entries NEEDED "$file" | grep -vE "$allowed")"
        expect "RPATH in $file" "" "$(dynamic_entries RPATH "$file")"
        expect "RUNPATH in $file" "" "$(dynamic_entries RUNPATH "$file" | grep -F "$BUILD")"
        expect "unresolved symbols" "" "$(ldd -r "$file" 2>&1 | grep -E 'undefined|not found')"
    done
    [[ $HAS_CUDA == ON ]] || return 0
    file=prefix/$LIBDIR/libgradsync_cuda.so
    expect "needs of $file" "" "$(dynamic_entries NEEDED "$file" | grep -vE "$allowed|^libcudart")"
    expect "exports of $file" gradsync_cuda_module "$(nm -D --defined-only -j "$file")"
}

test_header_alone() {
    local strict=(-Wall -Wextra -Wpedantic -Werror -fsyntax-only -I "$SOURCE/include")
    echo '#include <gradsync/gradsync.h>' >alone
    "$CC" -std=c99 "${strict[@]}" -x c alone
    skip_without c++
    c++ -std=c++11 "${strict[@]}" -x c++ alone
    # Linking shows that C++ sees the names unmangled.
    echo 'int main() { return !gradsync_version(); }' >>alone
    c++ -I "$SOURCE/include" -x c++ alone -x none "$BUILD/libgradsync.so"
}

test_find_package() {
    install_and_move
    use_prefix "$scratch/prefix"
}

# Runs the manual's own lines, as a user who has installed into the home directory.
test_pkg_config() {
    skip_without pkg-config
    install_and_move
    mv prefix .local
    cp consumer/main.c train.c
    # shellcheck disable=SC2016 # the end of a code block
    sed -n '/^export PKG_CONFIG_PATH=/,/^```/ { /^```/d; p }' "$SOURCE/docs/installing.md" |
        sed "s|/lib/|/$LIBDIR/|" >commands
    HOME=$scratch bash -e commands
    unset LD_LIBRARY_PATH
    run_two_ranks .local/bin/gradsync ./train
    expect version "$VERSION" \
        "$(PKG_CONFIG_PATH=.local/$LIBDIR/pkgconfig pkg-config --modversion gradsync)"
}

# The repository is made from the working tree, so that changes are tested before they are committed.
test_fetch_content() {
    skip_without git
    mkdir repository
    tar -C "$SOURCE" --anchored --exclude './build*' --exclude './.*' -c . | tar -C repository -x
    git -C repository init -q -b main
    git -C repository add .
    git -C repository -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false \
        commit -qm snapshot
    IFS='|' read -ra hints <<<"$NCCL_HINTS"
    use_with_cmake -DGIT_URL="file://$scratch/repository" -DGRADSYNC_CUDA="$HAS_CUDA" \
        -DGRADSYNC_ARCHITECTURES= -DCUDAToolkit_ROOT="$CUDA_ROOT" "${hints[@]}"
    local built=consumer/build/_deps/gradsync-build
    [[ $HAS_CUDA == OFF ]] || use_gpus "$built/gradsync"
    expect "developers' files" "" "$(find "$built" -name gpusim -o -name tests)"
}

test_archive() {
    cpack --config "$BUILD/CPackConfig.cmake" -G TGZ -B packages
    mkdir unpacked
    tar -C unpacked --strip-components 1 -xf packages/gradsync-*.tar.gz
    use_prefix "$scratch/unpacked"
}

test_deb() {
    skip_without dpkg-deb
    cpack --config "$BUILD/CPackConfig.cmake" -G DEB -B packages
    expect name gradsync "$(dpkg-deb --field packages/gradsync-*.deb Package)"
    dpkg-deb --extract packages/gradsync-*.deb root
    use_prefix "$scratch/root/usr"
}

"test_$1"
