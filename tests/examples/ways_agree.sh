#!/bin/sh
# Usage: ways_agree.sh GRADSYNC host|GPU TRAINER [OPTION...]
# Split into two parts or fully sharded, four ranks must reach the weights of one plain rank within
# rounding, and so must sharded ones that lose two of their number.
# The norm must be above the limit, so that a wrong one would change the weights.
set -eu
gradsync=$1 backend=$2 trainer=$3
shift 3
# shellcheck source=tests/examples/common.sh
. "$(dirname "$0")/common.sh"
need_ranks 4
directory=$(mktemp -d)
trap 'rm -r "$directory"' EXIT
cd "$directory"

train() {
    ranks=$1 way=$2
    shift 2
    if [ "$way" = losing ]; then
        "$gradsync" run -n "$ranks" --min-ranks 2 -- "$trainer" fully-sharded --lose-ranks "$@" \
            --epochs 1 --save "$way" >log
        grep -q "^back at step [1-9][0-9]* on 3 ranks" log
        grep -q "^back at step [1-9][0-9]* on 2 ranks" log
    else
        "$gradsync" run -n "$ranks" -- "$trainer" "$way" "$@" --epochs 1 --save "$way" >log
    fi
    cat log
    grep -q "^training on $ranks $backend rank" log
    awk '$1 == "epoch" { good = $4 < 2 && $7 > 0.5 } END { exit !good }' log
}

train 1 plain "$@"
for way in tensor-parallel fully-sharded losing; do
    train 4 "$way" "$@"
    awk '
        /nan|inf/ { malformed = 1 }
        FILENAME == "plain.0" { plain[$1] = $2; total++; next }
        {
            found += !seen[$1]++
            gap = $2 > plain[$1] ? $2 - plain[$1] : plain[$1] - $2
            if (gap > worst) worst = gap
        }
        END {
            print found " of " total " weights, at most " worst + 0 " from the plain ones"
            exit malformed || total != 25216 || found != total || worst > 1e-5
        }' plain.0 "$way".*
done
