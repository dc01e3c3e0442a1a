#!/usr/bin/env bash
# Makes sure that the toolchain is present, and prints the prefix of MLIR 22.
# Usage: setup.sh build|test|bench|check|explain. `check` installs nothing, and
# `explain` only lists the toolchain.
# MLIR_PREFIX names an installation to use.
set -euo pipefail

build_packages=(make cmake ninja-build ccache clang-22 lld-22 liblld-22-dev llvm-22-dev
  libmlir-22-dev mlir-22-tools libdlpack-dev nlohmann-json3-dev libzstd-dev zlib1g-dev
  libopenmpi-dev openmpi-bin)
test_packages=(llvm-22-tools clang-format-22 clang-tidy-22 libgmock-dev python3-dev
  iproute2 python3-venv qemu-user xz-utils)
# torch.compile and ggml are built with the system's compiler.
bench_packages=(g++ iproute2)

find_mlir() {
  local prefix
  for prefix in "${MLIR_PREFIX:-}" /usr/lib/llvm-22 "$(llvm-config --prefix 2>/dev/null)" \
    "${CONDA_PREFIX:-}" /usr/local /usr; do
    if grep -qs 'PACKAGE_VERSION "22\.' "$prefix"/lib*/cmake/mlir/MLIRConfigVersion.cmake; then
      echo "$prefix"
      return
    fi
  done
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_missing() {
  local package missing=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
      missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing ${missing[*]}"
  as_root apt-get update -qq
  if [[ " ${missing[*]} " == *-22* ]] && ! apt-cache show libmlir-22-dev >/dev/null 2>&1; then
    add_llvm_repository
  fi
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
}

# For releases whose own archive has no LLVM 22.
add_llvm_repository() {
  local codename key=/usr/share/keyrings/llvm.asc
  codename=$(. /etc/os-release && echo "${UBUNTU_CODENAME:-$VERSION_CODENAME}")
  as_root apt-get install -y -qq ca-certificates curl
  as_root curl -fsSL -o $key https://apt.llvm.org/llvm-snapshot.gpg.key
  echo "deb [signed-by=$key] https://apt.llvm.org/$codename/ llvm-toolchain-$codename-22 main" |
    as_root tee /etc/apt/sources.list.d/llvm-22.list
  as_root apt-get update -qq
}

explain_toolchain() {
  cat >&2 <<END
Install these, then try again:
  LLVM, MLIR and LLD 22 with their headers (set MLIR_PREFIX to their prefix)
  a C++20 compiler, CMake 3.22, Ninja, libgomp, nlohmann-json and the DLPack header
  for the Python package: Python 3.10 with its headers
  for the tests: lit, FileCheck, clang-format, clang-tidy, GoogleTest, qemu-user
On Debian and Ubuntu, with apt.llvm.org if they have no LLVM 22, a build needs:
  apt-get install ${build_packages[*]} python3-dev
END
  exit 1
}

[ "$1" != explain ] || explain_toolchain
packages=("${build_packages[@]}")
[ "$1" != test ] || packages+=("${test_packages[@]}")
[ "$1" != bench ] || packages+=("${bench_packages[@]}")
prefix=$(find_mlir)

if [ "$1" != check ] && command -v apt-get >/dev/null; then
  if [ -n "$prefix" ] && [ "$prefix" != /usr/lib/llvm-22 ]; then
    mapfile -t packages < <(printf '%s\n' "${packages[@]}" | grep -v -- -22)
  fi
  install_missing "${packages[@]}" >&2
  prefix=$(find_mlir)
fi

if [ -z "$prefix" ] || ! command -v cmake >/dev/null || ! command -v ninja >/dev/null; then
  explain_toolchain
fi
echo "$prefix"
