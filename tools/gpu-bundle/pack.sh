#!/usr/bin/env bash
# Packs BUILD/moe-gpu-bundle.tar.xz from built programs, from the project's root.
# Usage: pack.sh BUILD PYTHON HOST_PYTHON_VERSION
set -euo pipefail

build=$1 python=$2 host_python=$3
limit=40000000
name=moe-gpu-bundle
stage=$build/$name archive=$build/$name.tar.xz

find_interpreter() {
  local path
  for path in "${HOST_INTERPRETER:-}" "python$host_python" \
    "${PYENV_ROOT:-$HOME/.pyenv}/versions/$host_python".*/bin/python; do
    [[ $("$path" --version 2>/dev/null) != "Python $host_python."* ]] || {
      "$path" -c 'import sys; print(sys.executable)'
      return
    }
  done
  echo "error: the Python package is built for CPython $host_python, which is missing; set" \
    "HOST_INTERPRETER to one with its headers, or HOST_PYTHON to the host's version" >&2
  return 1
}
interpreter=$(find_interpreter)

rm -rf "$stage" "$archive"
for folder in gpu-bundle moe-tools; do
  cmake --install "$build/tools/$folder" --prefix "$stage" --strip >/dev/null
done
for tool in moe-compile moe-import moe-opt moe-run; do
  ln -s moe-tools "$stage/bin/$tool"
done
cp -r --parents pyproject.toml test/conftest.py test/Integration test/Python "$stage"
cp --parents test/Emulator/cuda_driver.py tools/bench/*.py tools/bench/peers/*.py "$stage"
cp -r tools/gpu-bundle/gpu_bundle "$stage/tools"
cp tools/gpu-bundle/run "$stage"
cp docs/gpu-bundle.md "$stage/README.md"
{ git describe --always --dirty 2>/dev/null || echo unknown; } >"$stage/REVISION"

# The package shares the tools' libraries.
package=$stage/python/moe_mlir extensions=$build/python-$host_python
cmake -S python-bindings/wheel -B "$extensions" -G Ninja --log-level=WARNING \
  -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$interpreter" \
  -Dnanobind_ROOT="$("$python" -m nanobind --cmake_dir)"
cmake --build "$extensions"
cmake --install "$extensions" --prefix "$package" --component extensions >/dev/null
cp -r python-bindings/moe_mlir "$package"
ln -s ../../../lib "$package/moe_mlir/lib"
PYTHONPATH=$package MOE_CACHE_MEGABYTES=0 "$interpreter" -S -B -c \
  'import moe_mlir; moe_mlir.compile(open("examples/train.mlir").read())'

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
  xz --x86 --lzma2=preset=2 --threads 0 >"$archive.partial"
size=$(stat --format %s "$archive.partial")
if [ "$size" -ge $limit ]; then
  echo "error: the archive has $size bytes, but must stay under $limit" >&2
  exit 1
fi
mv "$archive.partial" "$archive"
echo "Wrote $archive, $((size / 1000000)) MB"
