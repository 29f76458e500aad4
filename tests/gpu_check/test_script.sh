#!/usr/bin/env bash
# Runs scripts/gpu-check among stand-ins for the GPU's tools and for every program, so that its
# hardware branch and its handling of failures are tested on any machine.
set -euo pipefail
sources=$(cd "$(dirname "$0")/../.." && pwd)
root=$(mktemp -d)
trap 'rm -r "$root"' EXIT
cd "$root"

stand_in() {
    local path
    for path in "$@"; do
        mkdir -p "${path%/*}"
        ln -sf "$sources/tests/gpu_check/stand_in.sh" "$path"
    done
}

stand_in bin/{nvidia-smi,cc,cmake,python} toolkit/bin/{nvcc,compute-sanitizer} \
    scripts/{build,deps,torch-on-gpusim}
cp "$sources"/scripts/{gpu-check,two-ranks,common.sh} scripts
mkdir tests
cp -r "$sources/tests/gpu_check" tests
for build in build build-gpu-check; do
    stand_in $build/{gradsync,examples/digits,tests/ranks/test_{ranks,kernels}} \
        $build/tests/gpusim/checks/gpusim_conformance
    echo "GRADSYNC_CUDA_ROOT:INTERNAL=$root/toolkit" >$build/CMakeCache.txt
    echo libgradsync_cuda.so >$build/libgradsync.so
done
unset CUDA_VISIBLE_DEVICES PRESET CMAKE_FLAGS CC NCCL_DEBUG GPU_CHECK_PARTS
export PATH=$root/bin:$PATH PYTHON=python CALLS=$root/calls

fail() {
    cat output
    echo "line ${BASH_LINENO[1]}: $*"
    exit 1
}

# usage: check GPUS FAULTS EXIT_STATUS
check() {
    local status=0
    rm -f calls build*/gpu-check.md
    GPUS=$1 FAULTS=$2 scripts/gpu-check &>output || status=$?
    ((status == $3)) || fail "the exit status is $status"
    cat build*/gpu-check.md >report
}

# usage: holds FILE PATTERN...
holds() {
    local pattern
    for pattern in "${@:2}"; do
        tr -s ' ' <"$1" | grep -e "$pattern" >/dev/null || fail "$1 lacks: $pattern"
    done
}

check 1 "" 0
holds report 'Stand-in card.*1.2.3' 'release 4.5' 'gradsync 6.7.8' 'NCCL 9.10.11' \
    'accuracy | met | 96.0%' 'steps | passed' 'late_rank | skipped | no counters' \
    'racecheck | passed' 'flatten | met | 0.93' 'gradsync | MISSED | 1.50' 'a table of times'
holds calls '^build .*ARCHITECTURES=90 ' '^digits .*\[rank1\]' 'subset of 2' \
    '^compute-sanitizer --tool synccheck --kernel-name kns=gradsync'
holds report 'PyTorch wrapper | passed' 'PyTorch backend | passed' \
    'compiled, 1 ranks | measured' 'eager, 2 ranks | measured' 'recovery | passed' 'free in /dev/shm' 'Loopback: '
grep '^== ' output | paste -sd ' ' >order
holds order '^== build == gradsync check == digits == PyTorch wrapper .* == sanitizer: synccheck$'

GPU_CHECK_PARTS="kernels, digits" check 1 sandbox 0
holds report 'digits | passed' 'steps | skipped | GPU_CHECK_PARTS' 'memcheck | skipped | .*not support'
! grep -q ^test_ranks calls || fail "a part ran that was not chosen"
! GPUS=1 FAULTS='' GPU_CHECK_PARTS=digit scripts/gpu-check &>output || fail "an unknown part passed"
holds output "names 'digit', but the parts are: digits"
! GPUS=1 FAULTS='' GPU_CHECK_PARTS=, scripts/gpu-check &>output || fail "no part at all passed"

check 1 posing 1
holds report 'gradsync check | FAILED' 'check on one rank | passed' 'NCCL WARN Duplicate GPU' \
    'accuracy | met | 96.0%.*ranks: 1' 'wrapper | skipped' 'eager steps | passed'
holds calls 'subset of 1' 'compare.py .* --tables 1'
! grep -q '^digits .*rank[01]\]' calls || fail "digits still ran on two ranks"

check 2 "criterion build accuracy test racecheck torch-case no-transformers" 1
holds report 'Criterion | passed' 'build | FAILED' 'build the rest | passed' 'accuracy | FAILED' \
    'failures | FAILED' 'weights_survive | FAILED | |' \
    "the ranks' logs" 'racecheck | FAILED' 'conformance | passed'
holds report 'PyTorch backend | FAILED' 'ddp | FAILED | on rank 0' 'python has no transformers'
holds calls '^cmake .*--keep-going' '^digits .*\[\]$'

check 1 hang 1
holds report 'graphs | TIMED OUT' 'failures | passed'
holds output '^ok graphs/replays_give_results' 'plain_collectives.*out of time' 'about to hang'
GPU_CHECK_SECONDS=0 check 1 "" 1
holds report 'conformance | TIMED OUT | no time was left'

rm toolkit/bin/compute-sanitizer
check 1 "all-skipped on-host on-gpusim no-torch" 1
holds report 'backend | skipped | python has no PyTorch with CUDA'
holds report 'graphs | skipped' 'digits | FAILED' 'real CUDA | FAILED'
command -v compute-sanitizer || holds report 'memcheck | skipped | compute-sanitizer is not'

check 0 "" 0
holds report REHEARSAL 'fits its time | passed | jobs: 1 of 22, processes: 2' 'all parts fit | passed' \
    'memcheck | skipped' 'PyTorch wrapper | passed' 'tiny_gpt2, eager, 2 ranks | skipped | gpusim has no'
check 0 "many-jobs new-kernel" 1
holds report 'FAILED | jobs: 201 ' 'all parts fit | FAILED' 'Not launched: gradsync_b'
sed -i '/^graphs/d' tests/gpu_check/subset.txt
check 0 "no-jobs four-ranks" 1
holds report 'graphs | FAILED' 'FAILED | jobs: 0 ' 'FAILED | .* most ranks: 4'

: >build-gpu-check/libgradsync.so
check 1 "" 1
holds report 'CUDA build | FAILED'
