#!/usr/bin/env bash
# usage: sanitize.sh COMPUTE_SANITIZER TOOL PROGRAM
# Checks gradsync's kernels alone, since NCCL's and cuBLAS's would take most of the time. Exits with
# 77 where the tool cannot attach to the GPU, as in a sandbox.
set -euo pipefail
output=$(mktemp)
trap 'rm "$output"' EXIT
status=0
# NCCL probes for features with CUDA calls that may fail.
"$1" --tool "$2" --kernel-name kns=gradsync --report-api-errors no --error-exitcode 1 "$3" 2>&1 |
    tee "$output" || status=$?
if grep -q 'Device not supported' "$output"; then
    echo "skipped $2: compute-sanitizer does not support this device"
    exit 77
fi
exit $status
