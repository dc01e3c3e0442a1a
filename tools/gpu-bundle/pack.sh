#!/usr/bin/env bash
# Packs BUILD/moe-gpu-bundle.tar.xz from built programs, from the project's root.
# Usage: pack.sh BUILD PYTHON HOST_PYTHON_VERSION
set -euo pipefail

build=$1 python=$2 host_python=$3
limit=40000000
name=moe-gpu-bundle
stage=$build/$name archive=$build/$name.tar.xz

rm -rf "$stage" "$archive"
cmake --install "$build/tools/gpu-bundle" --prefix "$stage" --strip >/dev/null
for tool in moe-compile moe-import moe-opt moe-run; do
  ln -s moe-tools "$stage/bin/$tool"
done
cp -r --parents pyproject.toml test/conftest.py test/Integration "$stage"
cp --parents tools/bench/*.py tools/bench/peers/*.py "$stage"
cp -r tools/gpu-bundle/gpu_bundle "$stage/tools"
cp tools/gpu-bundle/run "$stage"
cp docs/gpu-bundle.md "$stage/README.md"
{ git describe --always --dirty 2>/dev/null || echo unknown; } >"$stage/REVISION"

# Each has a folder of its own, so that the host can take only those it lacks.
carry() {
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile --only-binary=:all: \
    --python-version "$host_python" --platform={manylinux2014,manylinux_2_28}_"$(uname -m)" \
    --no-warn-conflicts --target "$stage/python/$1" "$(grep "^$1[=>]" requirements.txt)" "${@:2}"
}
carry pytest
carry ml_dtypes --no-deps
carry liger_kernel --no-deps

trap 'rm -f "$archive.partial"' EXIT
tar --create --directory "$build" --exclude __pycache__ --owner 0 --group 0 $name |
  xz -2 --threads 0 >"$archive.partial"
size=$(stat --format %s "$archive.partial")
if [ "$size" -ge $limit ]; then
  echo "error: the archive has $size bytes, but must stay under $limit" >&2
  exit 1
fi
mv "$archive.partial" "$archive"
echo "Wrote $archive, $((size / 1000000)) MB"
