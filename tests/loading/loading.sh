#!/usr/bin/env bash
# usage: loading.sh TEST
# Checks which of NVIDIA's libraries a process loads, and from where. CMakeLists.txt sets SOURCE,
# BUILD, CC, CUDA_ROOT, CUDA_MAJOR, CUDART_DIRECTORY, NCCL_DIRECTORY, NCCL_INCLUDE_DIR,
# CUBLAS_LIBRARY and CUBLAS_INCLUDE_DIR.
set -euo pipefail
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset LD_LIBRARY_PATH

programs=$BUILD/tests/loading
gpusim=$BUILD/gpusim
cudart=libcudart.so.$CUDA_MAJOR
module=$(realpath "$BUILD/libgradsync_cuda.so")

fail() {
    printf '%s\n' "$@"
    exit 1
}

# usage: prints EXPECTED COMMAND...
prints() {
    "${@:2}" >output || fail "failed: ${*:2}"
    diff <(sort <<<"$1" | grep .) <(sort output) || fail "unexpected output (< expected, > found)"
}

# usage: refuses COMMAND... -- TEXT...
refuses() {
    local command=() text
    while [[ $1 != -- ]]; do
        command+=("$1")
        shift
    done
    ! "${command[@]}" >output 2>errors || fail "succeeded: ${command[*]}"
    for text in "${@:2}"; do
        grep -qF -- "$text" errors || fail "no '$text' in:" "$(cat errors)"
    done
}

# usage: hiding PATTERN COMMAND...
hiding() {
    HIDDEN_LIBRARIES=$1 LD_AUDIT=$programs/libhide_libraries.so "${@:2}"
}

on_gpusim() {
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$gpusim "$@"
}

test_host_ranks_need_none() {
    local all='*/lib@(cuda|nccl|cublas)*'
    hiding "$all" "$BUILD/gradsync" run -n 2 -- "$BUILD/gradsync" check --memory host >output
    grep -x 'OK: 2 ranks, host memory' output
    hiding "$all" "$BUILD/gradsync" plan resnet50 >/dev/null
}

test_each_is_loaded_at_first_use() {
    prints "" on_gpusim "$programs/program" host
    prints "$gpusim/$cudart"$'\n'"$module" on_gpusim "$programs/program" passthrough
    prints "$gpusim/$cudart"$'\n'"$module"$'\n'"$gpusim/libnccl.so.2" \
        on_gpusim "$programs/program" cuda
}

test_check_reports_the_loaded_files() {
    mkdir other
    cp "$BUILD/libgradsync.so.0" "$module" "$gpusim/libnccl.so.2" other
    LD_LIBRARY_PATH=other on_gpusim "$BUILD/gradsync" check --memory cuda >output
    grep -xF "gradsync: $scratch/other/libgradsync.so.0" output
    grep -xF "CUDA runtime: $(realpath "$gpusim/$cudart")" output
    grep -xF "NCCL: $scratch/other/libnccl.so.2" output
}

test_a_missing_one_is_named() {
    refuses hiding '*/libcudart*' "$programs/program" cuda -- GRADSYNC_ERR_CUDA "CUDA runtime" \
        "loader's path" "from $CUDART_DIRECTORY," "$cudart" GRADSYNC_MEMORY_HOST
    refuses hiding '*/libnccl*' on_gpusim "$programs/program" cuda -- GRADSYNC_ERR_NCCL \
        "loader's path" "from $NCCL_DIRECTORY," libnccl.so.2 LD_LIBRARY_PATH
}

test_the_other_ranks_learn_of_a_missing_one() {
    # shellcheck disable=SC2016 # each rank's shell expands these
    refuses hiding '*/libcudart*' on_gpusim "$BUILD/gradsync" run -n 2 sh -c \
        '[ "$RANK" = 1 ] || unset LD_AUDIT; exec "$0" check --memory cuda' "$BUILD/gradsync" -- \
        "gradsync[0] error: rank 1: the CUDA runtime could not be loaded"
}

test_the_builds_directory_comes_last() {
    HIDE_FROM_SEARCH=1 hiding '*/libnccl*' "$programs/open_nccl" >output
    grep -F " $(realpath "$NCCL_DIRECTORY/libnccl.so.2")" output
    HIDE_FROM_SEARCH=1 hiding '*/libcudart*' "$programs/program" passthrough >output || true
    grep -xF "$CUDART_DIRECTORY/$cudart" output
    grep -xF "$module" output
}

test_a_loaded_nccl_is_the_only_one() {
    local others=$gpusim/$cudart$'\n'$module$'\n'
    cp "$gpusim/libnccl.so.2" .
    prints "$others$scratch/libnccl.so.2" on_gpusim "$programs/program" cuda "$scratch/libnccl.so.2"
    LC_ALL=C sed 's/libnccl\.so\.2/libnccX.so.2/g' libnccl.so.2 >libnccX.so.2
    prints "$others$scratch/libnccX.so.2" \
        on_gpusim env LD_PRELOAD="$scratch/libnccX.so.2" "$programs/program" cuda
}

test_an_nccl_that_lacks_a_function_is_named() {
    LC_ALL=C sed 's/ncclRecv/ncclRecX/g' "$gpusim/libnccl.so.2" >libnccl.so.2
    LD_LIBRARY_PATH=$scratch refuses on_gpusim "$programs/program" cuda -- \
        "$scratch/libnccl.so.2 lacks ncclRecv"
}

test_the_module_is_found_beside_the_library() {
    mkdir real linked
    cp "$BUILD/libgradsync.so.0" "$module" real
    ln -s ../real/libgradsync.so.0 linked
    # The program leaves the directory to which this path is relative.
    LD_LIBRARY_PATH=linked prints "$gpusim/$cudart"$'\n'"$scratch/real/libgradsync_cuda.so" \
        on_gpusim "$programs/program" passthrough
}

test_a_missing_or_foreign_module_is_named() {
    cp "$BUILD/libgradsync.so.0" .
    export LD_LIBRARY_PATH=$scratch
    refuses on_gpusim "$programs/program" cuda -- "$scratch/libgradsync_cuda.so" "No such file"
    LC_ALL=C sed 's/\(GRADSYNC_PRIVATE_\)[0-9a-f]/\1x/g' "$module" >libgradsync_cuda.so
    refuses on_gpusim "$programs/program" cuda -- "$scratch/libgradsync_cuda.so" "same build"
    prints "" "$programs/program" host
}

test_a_program_may_have_a_static_runtime() {
    [[ -x $programs/program_with_static_cudart ]] || exit 77
    prints "$gpusim/$cudart"$'\n'"$module"$'\n'"$gpusim/libnccl.so.2" \
        on_gpusim "$programs/program_with_static_cudart" cuda
}

test_captures_register_nothing_unless_asked_or_too_late() {
    unset NCCL_GRAPH_REGISTER
    prints "0 frees" "$programs/captures_register"
    prints "0 frees" env NCCL_GRAPH_REGISTER= "$programs/captures_register"
    prints "1 keeps" env NCCL_GRAPH_REGISTER=1 "$programs/captures_register"
    prints "0 keeps" env LD_PRELOAD="$gpusim/libnccl.so.2" "$programs/captures_register"
    prints "0 frees" env LD_PRELOAD="$gpusim/libnccl.so.2" NCCL_GRAPH_REGISTER=0 \
        "$programs/captures_register"
}

# ---- With NVIDIA's wheels ------------------------------------------------------------------------

# usage: wheel PACKAGE VERSION
wheel() {
    "$SOURCE/scripts/nvidia-package" "$@"
}

# usage: accepts PACKAGE VERSION
accepts() {
    local directory
    directory=$(wheel "$@")/nvidia/nccl/lib
    LD_LIBRARY_PATH=$directory prints "$2 $directory/libnccl.so.2" "$programs/open_nccl"
}

test_the_oldest_real_nccl_is_accepted() {
    accepts nvidia-nccl-cu12 2.27.3
}

test_the_newest_real_nccl_is_accepted() {
    accepts nvidia-nccl-cu13 2.32.7
}

test_real_nccl_2_26_is_refused() {
    local directory
    directory=$(wheel nvidia-nccl-cu12 2.26.2)/nvidia/nccl/lib
    LD_LIBRARY_PATH=$directory refuses "$programs/open_nccl" -- \
        "$directory/libnccl.so.2 is version 2.26.2" "2.27.3 or later" \
        "pip install 'nvidia-nccl-cu$CUDA_MAJOR>=2.27.3'"
}

# usage: oldest_runtime MAJOR
# Prints the directory of the oldest libcudart that a PyTorch for that major version may bring.
oldest_runtime() {
    if (($1 == 12)); then
        echo "$(wheel nvidia-cuda-runtime-cu12 12.1.105)/nvidia/cuda_runtime/lib"
    else
        echo "$(wheel nvidia-cuda-runtime "$1.0.48")/nvidia/cu$1/lib"
    fi
}

# Without a GPU the program fails afterwards, when the module finds none.
test_the_module_loads_beside_the_oldest_runtime() {
    local directory
    directory=$(oldest_runtime "$CUDA_MAJOR")
    "$programs/program" passthrough "$directory/$cudart" >output || true
    grep -xF "$directory/$cudart" output
    grep -xF "$module" output
}

# The headers choose among the runtime's functions, so this needs no toolkit of CUDA 12. The files
# that use cuBLAS are left out, since its header is of this toolkit.
test_cuda_12_9_headers_call_only_what_12_1_has() {
    local runtime compiler oldest sources
    mapfile -t sources < <(grep -L 'cublas\.h"' "$SOURCE"/src/backend/cuda/{.,*}/*.c)
    runtime=$(wheel nvidia-cuda-runtime-cu12 12.9.79)/nvidia/cuda_runtime
    compiler=$(wheel nvidia-cuda-nvcc-cu12 12.9.86)/nvidia/cuda_nvcc
    oldest=$(oldest_runtime 12)
    "$CC" -shared -fPIC -o module.so -D_GNU_SOURCE -DGRADSYNC_CUDA_MAJOR=12 \
        -DGRADSYNC_{CUDART,NCCL,CUBLAS}_DIRECTORY='""' -DGRADSYNC_OLDEST_NCCL='""' \
        -DGRADSYNC_OLDEST_NCCL_CODE=0 -I"$SOURCE"/{include,src,cuda} \
        -isystem"$runtime/include" -isystem"$compiler/include" \
        -idirafter"$NCCL_INCLUDE_DIR" "${sources[@]}"
    nm -D --undefined-only module.so | grep -o ' cuda\w*' | sort >called
    nm -D --defined-only "$oldest/libcudart.so.12" | grep -o ' cuda\w*' | sort >defined
    grep -x ' cudaMalloc' called
    prints "" comm -23 called defined
}

# Makes ./toolkit, a CUDA toolkit without NCCL and cuBLAS, and lays its cuBLAS out as a wheel.
make_bare_toolkit() {
    local package=packages/nvidia/cublas
    ((CUDA_MAJOR == 12)) || package=packages/nvidia/cu$CUDA_MAJOR
    cp -rsL "$CUDA_ROOT" toolkit
    cp --remove-destination "$CUDA_ROOT/bin/nvcc" toolkit/bin # nvcc looks beside its own path
    find toolkit \( -name '*nccl*' -o -name '*cublas*' \) -prune -exec rm -r {} +
    mkdir -p "$package"/{include,lib}
    ln -s "$CUBLAS_INCLUDE_DIR"/cublas*.h "$package/include"
    ln -s "$(dirname "$(realpath "$CUBLAS_LIBRARY")")"/libcublas*.so."$CUDA_MAJOR" "$package/lib"
}

test_builds_with_only_wheels_and_an_old_header() {
    local too_old nccl
    too_old=$(wheel nvidia-nccl-cu12 2.26.2)/nvidia/nccl
    nccl=$(wheel nvidia-nccl-cu12 2.27.3)/nvidia/nccl
    make_bare_toolkit
    ln -s "$nccl" packages/nvidia
    "${PYTHON:-python3}" -m venv --without-pip bare
    PYTHON=$scratch/bare/bin/python PYTHONPATH=$scratch/packages \
        cmake -S "$SOURCE" -B build -DNCCL_ROOT="$too_old" -DGRADSYNC_WERROR=ON \
        -DGRADSYNC_ARCHITECTURES= -DCMAKE_CUDA_COMPILER="$scratch/toolkit/bin/nvcc" \
        -DCUDAToolkit_ROOT="$scratch/toolkit" \
        -DCMAKE_IGNORE_PATH='/usr/include;/usr/local/include' \
        -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF | tee log
    grep -F 'passing over NCCL 2.26.2' log
    local found
    for found in NCCL_INCLUDE_DIR NCCL_LIBRARY CUBLAS_INCLUDE_DIR CUBLAS_LIBRARY; do
        grep "^$found:[A-Z]*=$scratch/packages/nvidia/" build/CMakeCache.txt
    done
    cmake --build build --parallel 2 --target gradsync_cli digits gpusim_nccl gpusim_cublas peer_gpu
    on_gpusim build/gradsync run -n 2 -- build/gradsync check --memory cuda >output
    grep -x 'OK: 2 ranks, CUDA memory' output
}

# usage: pip_install HIDE_TOOLKIT
# Installs into ./user, which is not on the PATH, with only ./toolkit and that environment to draw on.
pip_install() {
    local options=(-DGRADSYNC_ARCHITECTURES= -DCMAKE_C_FLAGS_RELWITHDEBINFO=-O0
        "-DCMAKE_CUDA_COMPILER=$scratch/toolkit/bin/nvcc" "-DCUDAToolkit_ROOT=$scratch/toolkit"
        "-DCMAKE_IGNORE_PATH=/usr/include;/usr/local/include"
        -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=$1")
    env -u NCCL_ROOT PYTHON="$scratch/bare/bin/python" CMAKE_ARGS="${options[*]}" \
        CMAKE_BUILD_PARALLEL_LEVEL=2 user/bin/pip install --no-cache-dir "$SOURCE"
}

test_pip_builds_the_gpu_half_or_says_why_not() {
    local nccl site
    nccl=$(wheel nvidia-nccl-cu12 2.27.3)/nvidia/nccl
    make_bare_toolkit
    "${PYTHON:-python3}" -m venv --without-pip bare
    "${PYTHON:-python3}" -m venv user
    refuses pip_install ON -- "no CUDA toolkit" CMAKE_ARGS=-DGRADSYNC_CUDA=OFF
    refuses pip_install OFF -- "no NCCL 2.27.3" "nvidia-nccl-cu$CUDA_MAJOR" \
        CMAKE_ARGS=-DGRADSYNC_CUDA=OFF
    site=$(echo user/lib/python*/site-packages)
    ln -s "$nccl" packages/nvidia
    mv packages/nvidia "$site"
    pip_install OFF
    on_gpusim user/bin/gradsync run -n 2 -- user/bin/gradsync check --memory cuda >output
    grep -x 'OK: 2 ranks, CUDA memory' output
}

"test_$1"
