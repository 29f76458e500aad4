#!/usr/bin/env bash
# usage: run_subset.sh TEST_RANKS PART RANKS
# Runs one part of subset.txt on CUDA memory, and prints each outcome at once. Exits with 77 if
# every test was skipped, and fails if the part is empty or names a test that does not exist.
set -euo pipefail
export GRADSYNC_TEST_MEMORY=cuda GRADSYNC_TEST_SUBSET=$3
mapfile -t tests < <(awk -v part="$2" '$1 == part { print $2 }' "$(dirname "$0")/subset.txt")
((${#tests[@]} > 0)) || { echo "FAILED  subset.txt has no part called $2"; exit 1; }
output=$(mktemp)
trap 'rm "$output"' EXIT
# Criterion leaves this process group, which is all that `timeout` signals, so it is killed by id.
trap 'kill -KILL $! || true; echo "FAILED  $test: out of time"; cat "$output"; exit 1' TERM

status=77
for test in "${tests[@]}"; do
    code=0
    "$1" --filter "$test" &>"$output" &
    wait $! || code=$?
    case $code in
    0)
        echo "ok      $test"
        ((status == 1)) || status=0
        ;;
    77)
        reason=$(sed -n '/^skipped a check: / { s///p; q }' "$output")
        echo "skipped $test: ${reason:-this machine cannot run it}"
        ;;
    *)
        echo "FAILED  $test"
        cat "$output"
        status=1
        ;;
    esac
done
exit $status
