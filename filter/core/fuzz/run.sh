#!/usr/bin/env bash
# run.sh SECONDS TARGET...: fuzzes each target in turn. A failing input is left in artifacts/.
set -euo pipefail
cd "$(dirname "$0")"

seconds=$1
shift

# Keys and phrases that the parsers compare with, and edge values, which a fuzzer would be slow to guess.
mkdir -p corpus
grep -rhoE '"[A-Za-z_./: -]{3,40}"' ../src | sort -u | sed -E 'p; s/"(.*)"/"\\"\1\\":"/' >corpus/words.dict
printf '"%s"\n' 4294967295 18446744073709551615 1000000000 1e308 NaN >>corpus/words.dict

for target in "$@"; do
    seeds=seeds/$target
    [[ -d $seeds ]] || seeds=../../../testdata/dialects
    mkdir -p "corpus/$target"
    # The core has no unsafe code, so it needs no sanitizer, and thus no nightly Rust.
    cargo fuzz run --sanitizer none --debug-assertions "$target" "corpus/$target" "$seeds" -- \
        -dict=corpus/words.dict -max_len=2048 -timeout=10 -max_total_time="$seconds" -print_final_stats=1
done
