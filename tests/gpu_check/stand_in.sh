#!/usr/bin/env bash
# Plays every program that scripts/gpu-check starts, by the name of the link that it is run through.
# GPUS is the number of GPUs, and FAULTS lists what goes wrong. CALLS receives each command line.
echo "${0##*/} $* [${CMAKE_FLAGS:-}] [${NCCL_HOSTID:-}]" >>"$CALLS"

has_fault() {
    [[ " $FAULTS " == *" $1 "* ]]
}

# The alarm makes `timeout`, which leads this process group, act as if its time were up. Like
# Criterion, this outlives the signal that follows.
hang() {
    trap '' TERM
    echo "about to hang"
    kill -ALRM "$(cut -d ' ' -f 5 /proc/$$/stat)"
    exec sleep 60
}

trace() {
    printf '%s\n' "$@" >>"${GPUSIM_TRACE:-/dev/null}"
}

case ${0##*/}:$* in
nvidia-smi:-L) seq -f 'GPU %g: Stand-in' "$GPUS" ;;
nvidia-smi:--query-gpu=index\ *) seq "$GPUS" ;;
nvidia-smi:--query-gpu=compute_cap\ *) echo 9.0 ;;
nvidia-smi:*) echo "0, Stand-in card, 9.0, 1 MiB, 1.2.3" ;;
nvcc:*) echo "Stand-in tools, release 4.5" ;;
cc:--version) echo "stand-in cc" ;;
cc:*) ! has_fault criterion ;;
build:*) ! has_fault build ;;
cmake:* | deps:*) ;;
compute-sanitizer:*)
    ! has_fault sandbox || { echo "========= Error: Device not supported." && exit 1; }
    ! has_fault "$2" && "${@: -1}"
    ;;
gradsync:--version) echo "gradsync 6.7.8" ;;
gradsync:check*)
    trace "process $RANK"
    if has_fault posing && [[ $NCCL_HOSTID ]]; then
        [[ $NCCL_DEBUG != INFO ]] || echo "0 NCCL WARN Duplicate GPU" >"${NCCL_DEBUG_FILE/\%p/$$}"
        exit 1
    fi
    echo "OK: $WORLD_SIZE ranks"
    echo "NCCL 9.10.11"
    ! has_fault on-gpusim || echo "No GPU was checked: this was gpusim."
    ;;
gradsync:run*)
    export WORLD_SIZE=$3
    RANK=0 "${@:5}" && { (($3 == 1)) || RANK=1 "${@:5}" >/dev/null; }
    ;;
digits:*)
    trace "process $RANK"
    echo "training on $WORLD_SIZE $(has_fault on-host && echo host || echo GPU) ranks"
    echo "test accuracy: $(has_fault accuracy && echo 95.9 || echo 96.0)%"
    ;;
test_ranks:*)
    trace "process 0" "process $(has_fault four-ranks && echo 3 || echo 1)"
    echo "subset of $GRADSYNC_TEST_SUBSET" >>"$CALLS"
    case $2 in
    graphs/plain_collectives*) ! has_fault hang || hang ;;
    failures/a_dead_rank*) ! has_fault test || { echo "the ranks' logs" && exit 1; } ;;
    devices/no_kernel_loads*) echo "skipped a check: no counters" && exit 77 ;;
    esac
    ! has_fault all-skipped || exit 77
    ;;
test_kernels:*)
    trace "kernel gradsync_a" "launch gradsync_a"
    ! has_fault new-kernel || trace "kernel gradsync_b"
    ;;
gpusim_conformance:*)
    has_fault no-jobs || trace "process 0"
    ! has_fault many-jobs || for _ in {1..200}; do trace "process 0"; done
    ;;
python:*cuda.is_available*) ! has_fault no-torch ;;
python:*transformers*) ! has_fault no-transformers ;;
torch-on-gpusim:--prepare) echo python ;;
*:*_cases.py*)
    trace "process $RANK"
    ! has_fault torch-case || ! echo "FAILED ddp: on rank $RANK"
    ;;
*:bench/pytorch.py*)
    trace "process $RANK"
    echo "measured $6, $5, $WORLD_SIZE ranks: DDP on NCCL / DataParallel 1.01"
    ;;
python:*)
    trace "process 0"
    echo "| a table of times |" >"$6/gpu.md"
    printf '%s\n' "met copy / flatten: 0.93" "MISSED DDP / gradsync: 1.50"
    ;;
*) ! echo "no stand-in for ${0##*/} $*" >&2 ;;
esac
