#!/bin/sh
# Usage: learns_text.sh GRADSYNC LANGUAGE_MODEL TEXT
# In 100 steps every method must do clearly better than guessing among 32 symbols, which loses 3.47
# nats. Local SGD and DiLoCo on F32 or BF16 must send a hundredth of plain training's bytes, and the
# 8-bit wire a quarter.
set -eu
table=$("$1" run -n 2 -- "$2" "$3" 100)
echo "$table"
echo "$table" | awk -F '|' '
    $2 ~ /^ plain/ { bytes = $3 + 0 }
    $5 + 0 > 0 && $5 + 0 < 3 { learned++ }
    $2 ~ /H = |the same/ { thrifty += $3 * 100 == bytes }
    $2 ~ /^ 8-bit/ { quartered = $3 < 0.26 * bytes }
    END { exit learned != 9 || thrifty != 4 || !quartered }'
