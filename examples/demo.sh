#!/bin/sh
# Records a matmul that sums 4,096 values in f16, then replays it with data tiling.
# The exact answer is 409.5, and one of the two builds gives 256.
set -eu
program=$(cd "$(dirname "$0")" && pwd)/f16_matmul.mlir
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$program" .

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show iree-replay record f16_matmul.mlir --input=3x4096xf16=0.1 --input=4096x2xf16=1 -o demo.ireebundle
show iree-replay show demo.ireebundle
status=0
show iree-replay run demo.ireebundle --compile-flag=--iree-opt-data-tiling || status=$?
# Exit code 1 means drift, which is what this demo is here to show.
test "$status" = 1
