#!/usr/bin/env bash
# usage: check_model.sh RANKS:BALLOTS...
# Searches all states of the membership protocol's model with spin, for each size, with and without a
# witness. Then it shows that the search finds a fault if any one rule is broken.
set -euo pipefail

model=$(realpath "$(dirname "$0")/protocol.pml")
command -v spin >/dev/null || { echo "spin is missing; it comes with Debian's spin" >&2; exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# usage: search OPTIMISATION DEFINITION...
search() {
    spin -a "${@:2}" "$model" >log
    cc "$1" -w -DSAFETY -DNOFAIR -DMEMLIM=4096 -o pan pan.c
    ./pan -E -n -w22 >log
}

# usage: prove SIZE [DEFINITION]
prove() {
    search -O1 "-DN=${1%:*}" "-DBALLOTS=${1#*:}" "${@:2}"
    if ! grep -q 'errors: 0$' log || grep -qE 'not completed|too small|out of memory' log; then
        cat log >&2
        exit 1
    fi
    echo "${1%:*} ranks, ${1#*:} ballots${2:+, a witness}: no fault in" \
        "$(awk '/states, stored/ { print $1 }' log) states"
}

# usage: refute FAULT [DEFINITION]
refute() {
    search -O0 -DN=4 -DBALLOTS=2 "-D$1" "${@:2}"
    grep -q 'assertion violated' log || { echo "the search misses $1" >&2; exit 1; }
    echo "$1 is found${2:+ with a witness}"
}

for size in "$@"; do
    prove "$size"
    prove "$size" -DWITNESS
done
for fault in NO_FENCE ANY_TIE NO_ADOPTION NEVER_DECIDES; do
    refute $fault
done
for fault in FICKLE COUNTS_RANKS TAKES_WORD NEVER_SMALLER; do
    refute $fault -DWITNESS
done
