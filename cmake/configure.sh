#!/usr/bin/env bash
# Sets up the toolchain and configures build/, from the project's root.
# Usage: configure.sh build|test|check. Once the tests are on they stay on, so
# that going back and forth between `make demo` and `make test` rebuilds nothing.
set -euo pipefail

prefix=$(cmake/setup.sh "$1")
options=()
if [ ! -e build/build.ninja ]; then
  options+=(-G Ninja "-DCMAKE_PREFIX_PATH=$prefix" -DMOE_BUILD_TESTS=OFF)
  if [ -x "$prefix/bin/clang++" ]; then
    options+=("-DCMAKE_C_COMPILER=$prefix/bin/clang" "-DCMAKE_CXX_COMPILER=$prefix/bin/clang++")
    if [ -x "$prefix/bin/ld.lld" ]; then
      options+=(-DCMAKE_{EXE,SHARED,MODULE}_LINKER_FLAGS=-fuse-ld=lld)
    fi
  fi
fi
[ "$1" != test ] || options+=(-DMOE_BUILD_TESTS=ON)
[ ${#options[@]} = 0 ] || cmake -S . -B build --log-level=WARNING "${options[@]}" ||
  cmake/setup.sh explain
