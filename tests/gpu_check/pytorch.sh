#!/usr/bin/env bash
# usage: pytorch.sh data_parallel|backend|eager|compiled RANKS
# Runs cases of the Python package on CUDA tensors, or times whole steps, beside DDP on NCCL.
. "$(dirname "$0")/../../scripts/common.sh"
what=$1 ranks=$2 gpus=$(gpu_count)

skip() {
    echo "skipped $what: $*"
    exit 77
}

# pip would need a network, so the package is put together from links.
link_package() {
    mkdir "$scratch/gradsync"
    ln -s "$PWD"/python/gradsync/* "$scratch/gradsync"
    ln -s "$PWD/$BUILD" "$scratch/gradsync/lib"
    export PYTHONPATH=$scratch${PYTHONPATH:+:$PYTHONPATH}
}

# usage: run RANKS ARGUMENT...
run() {
    local launch=(scripts/two-ranks)
    (($1 == 2)) || launch=("$BUILD/gradsync" run -n "$1" --)
    "${launch[@]}" "$interpreter" "${@:2}"
}

run_cases() {
    ((ranks > 1)) || skip "the cases need several ranks"
    GRADSYNC_TIMEOUT=$timeout_s run 2 "python/tests/${what}_cases.py" "$@"
}

time_steps() {
    local bench=(bench/pytorch.py --device cuda --mode "$what")
    "$PYTHON" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("transformers"))' ||
        skip "$PYTHON has no transformers"
    if ((gpus == 0)); then
        # Neither Inductor's kernels nor the profiler can run on gpusim. One model for each mode keeps
        # the rehearsal short.
        local -A models=([eager]=tiny_gpt2 [compiled]=tiny_resnet)
        run "$ranks" "${bench[@]}" "${models[$what]}" --rounds 1 --compiler aot_eager --no-idle |
            sed 's/^measured \([^:]*\):.*/skipped \1: gpusim has no timings/'
        return
    fi
    run $((ranks > 1 ? gpus : 1)) "${bench[@]}" resnet50 gpt2
    # Ranks that share a GPU take turns on it, so this shows only the host's time.
    if ((gpus < ranks)) && [[ $what == eager ]]; then
        run 2 "${bench[@]}" resnet50 gpt2 --rounds 3
    fi
}

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export GRADSYNC_TEST_DEVICE=cuda GRADSYNC_TEST_DIRECTORY=$scratch PYTHONUNBUFFERED=1
if ((gpus == 0)); then
    PYTHON=$(scripts/torch-on-gpusim --prepare)
    interpreter=scripts/torch-on-gpusim timeout_s=120
else
    "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
        skip "$PYTHON has no PyTorch with CUDA"
    link_package
    interpreter=$PYTHON timeout_s=10
fi

# The comparisons with DDP come first, since a case that fails may put the later ones out of step.
case $what in
data_parallel)
    run_cases buffers_are_ddps gradients_leave_during_backward no_sync_accumulates \
        unused_parameters autocast_with_grad_scaler wires an_exception_in_backward_skips_the_step \
        ctrl_c_in_backward
    ;;
backend) run_cases ddp all_reduce all_to_all new_group fsdp2_and_its_checkpoint ctrl_c_in_ddp ;;
eager | compiled) time_steps ;;
esac
