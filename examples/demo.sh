#!/usr/bin/env bash
# What `make demo` runs: compiles a Qwen3-30B-A3B layer, checks it against the
# reference, and times it beside the best that this machine could do.
set -euo pipefail
cd "$(dirname "$0")/.."
export LC_ALL=C PATH="$PWD/build/bin:$PATH"

layer=examples/qwen3-30b-a3b.mlir
module=build/qwen3-30b-a3b.so
hidden=2048 width=768 experts=128 top_k=8 element_bytes=2

# field NAME JSON: prints a number or a string from a flat JSON object.
field() { sed -nE "s/.*\"$1\": *(\"([^\"]*)\"|([^,} ]*)).*/\2\3/p" <<<"$2"; }

show() {
  echo "\$ $*"
  "$@"
}

# floor_ms TOKENS CEILINGS: the time that the layer's arithmetic needs, or that
# reading the weights of the experts in use needs, whichever is longer.
floor_ms() {
  awk -v tokens="$1" -v gflops="$(field bf16_gflops "$2")" -v gbps="$(field read_gbps "$2")" \
    -v weights=$((3 * hidden * width)) -v experts=$experts -v k=$top_k -v size=$element_bytes '
    BEGIN {
      active = experts * (1 - (1 - k / experts) ^ tokens)
      compute = 2 * tokens * k * weights / gflops / 1e6
      memory = active * weights * size / gbps / 1e6
      if (compute > memory) print compute, "arithmetic"; else print memory, "memory"
    }'
}

target=cuda
ceilings=$(moe-ceilings --target cuda --json 2>/dev/null) || target=cpu

echo
echo "One MoE layer of Qwen3-30B-A3B in bf16: $experts experts, $top_k for each token."
show moe-compile $layer --target $target -o $module
show moe-run $module --target $target --random --tokens 16 --check

[ $target = cuda ] || ceilings=$(moe-ceilings --json)
printf '\n%s can do %.0f GFLOP/s in bf16 and read %.1f GB/s.\n' "$(field device "$ceilings")" \
  "$(field bf16_gflops "$ceilings")" "$(field read_gbps "$ceilings")"
printf '%6s %12s %12s %13s  %s\n' tokens time floor 'time / floor' 'floor set by'
for tokens in 1 512; do
  timing=$(moe-run $module --target $target --random --tokens $tokens --benchmark --json)
  echo $tokens "$(field median_ms "$timing")" "$(floor_ms $tokens "$ceilings")" |
    awk '{ printf "%6d %9.3f ms %9.3f ms %12.2fx  %s\n", $1, $2, $3, $2 / $3, $4 }'
done
