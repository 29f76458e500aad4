# shellcheck shell=bash
# Sourced by every script here. Moves to the project's root and reads the variables of `make help`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

: "${PRESET:=default}" "${JOBS:=$(nproc)}" "${PYTHON:=python3}"
export PRESET JOBS PYTHON
BUILD=build
[[ $PRESET == default ]] || BUILD=build-$PRESET
# The generated makefiles choose their own parallelism, and take none of our variables.
unset MAKEFLAGS MAKELEVEL

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

need() {
    have "$1" || fail "$1 is missing; on Debian and Ubuntu it is in the package ${2:-$1}"
}

# usage: python_tools NAME [REQUIREMENT...]
# Prints the directory of programs of an environment in .cache/, which it installs if need be.
python_tools() {
    local environment=$PWD/.cache/$1-tools
    if [[ ! -e $environment/installed || $(<"$environment/installed") != "${*:2}" ]]; then
        "$PYTHON" -m venv --clear "$environment" || return
        (($# == 1)) || "$environment/bin/pip" install --quiet "${@:2}" >&2 || return
        echo "${*:2}" >"$environment/installed"
    fi
    echo "$environment/bin"
}

# The real GPUs that CUDA programs will see, one a line.
visible_gpus() {
    nvidia-smi -L 2>/dev/null | grep '^GPU ' >/dev/null || return 0
    if [[ -v CUDA_VISIBLE_DEVICES ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | sed '/^-/,$d; /^$/d'
    else
        nvidia-smi --query-gpu=index --format=csv,noheader
    fi
}

gpu_count() {
    visible_gpus | wc -l
}

# The module's file could be left over from an earlier configuration, so this asks the library.
built_with_cuda() {
    grep -qsF libgradsync_cuda.so "$BUILD/libgradsync.so"
}

system_has_criterion() {
    "${CC:-cc}" -E -x c - <<<'#include <criterion/criterion.h>' &>/dev/null
}
