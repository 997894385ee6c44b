#!/usr/bin/env bash
# Prepares the compiler and the static libraries that the wheel is built with, and prints their
# folder. It holds toolchain.cmake, the libraries' licences, and `glibc`, the oldest that will do.
#
# Usage: toolchain.sh x86_64|aarch64
#
# The compiler is conda-forge's GCC, which builds against glibc 2.28. The libraries are built from
# Debian 13's sources, which carry Debian's security fixes.
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../common.sh"

machine=$1
sources=(fmtlib gloo highway hwloc libssh2 openssl spdlog yaml-cpp)
# Only the headers of these packages are used.
headers=(libasio-dev libcli11-dev libdlpack-dev libpmix-dev nlohmann-json3-dev)
# Nothing of these gets into the wheel. The C++ tests need Debian 12's version of Catch2.
unshipped=(catch2/bookworm libpython3.11-dev)

declare -A debian_architecture=([x86_64]=amd64 [aarch64]=arm64)
declare -A conda_platform=([x86_64]=linux-64 [aarch64]=linux-aarch64)
home=$cache/wheel/$machine

# Sets $glibc, and $tools, with which the paths of gcc, g++, ar and so on begin.
choose_compiler() {
  local gcc=$home/gcc-14 platform=${conda_platform[$machine]}
  glibc=2.28 tools=$gcc/bin/$machine-conda-linux-gnu-
  [[ ! -e $gcc/complete ]] || return 0
  if find_conda >/dev/null; then
    rm -rf "$gcc"
    create_from_conda_forge "$gcc" "gxx_impl_$platform=14" "sysroot_$platform=$glibc" ||
      die "GCC could not be installed from conda-forge"
    # This GCC would put its own folder into the run path of every binary.
    sed -i 's/%{!static:-rpath [^}]*}//' "$("${tools}gcc" -print-file-name=specs)"
    # The emulator looks for libraries only in the sysroot.
    cp "$("${tools}gcc" -print-file-name=libgcc_s.so.1)" "$("${tools}gcc" -print-sysroot)/lib64"
    touch "$gcc/complete"
  elif [[ $machine == "$(uname -m)" ]]; then
    glibc=$(getconf GNU_LIBC_VERSION | cut -d' ' -f2) tools=/usr/bin/
  else
    die "the cross compiler comes from conda-forge. Put micromamba or conda on the PATH"
  fi
}

# This apt has lists of its own, so it needs no root and leaves the system's settings alone.
own_apt() {
  apt-get -qq -o Dir::State="$home/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$home/apt" \
    -o Dir::Etc::SourceList="$home/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null \
    -o APT::Architecture="${debian_architecture[$machine]}" -o APT::Sandbox::User="$(id -un)" "$@"
}

# Prints lines such as "<mirror> bookworm-security", from the system's own settings.
debian_mirrors() {
  # shellcheck disable=SC2016 # apt fills in the fields.
  apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Origin: Debian' | sort -u |
    grep -E ' bookworm(-security)?$'
}

update_lists() {
  debian_mirrors >/dev/null || as_root apt-get update -qq
  debian_mirrors >/dev/null ||
    die "apt knows no mirror of Debian 12, where the wheel is built. Elsewhere, run: pip install ."
  mkdir -p "$home/apt/lists/partial"
  debian_mirrors | while read -r mirror suite; do
    echo "deb $mirror $suite main"
    printf '%s\n' {deb,deb-src}" $mirror ${suite/bookworm/trixie} main"
  done >"$home/apt/sources.list"
  own_apt update
}

download() {
  local name
  own_apt download "${headers[@]}" "${unshipped[@]}"
  for name in ./*.deb; do dpkg-deb --extract "$name" "$target"; done
  for name in "${headers[@]}"; do
    cp "$target/usr/share/doc/$name/copyright" "$target/licences/$name.txt"
    # shellcheck disable=SC2016 # dpkg-deb fills in the fields.
    dpkg-deb --show --showformat '${Package}: ${source:Package}=${source:Version}\n' "$name"_*.deb
  done >"$target/licences/versions"

  own_apt source --download-only "${sources[@]}"
  for name in "${sources[@]}"; do
    dpkg-source --no-check --extract "$name"_*.dsc "$name" # apt has checked the hashes.
    cp "$name/debian/copyright" "$target/licences/$name.txt"
    echo "$name: $name=$(cd "$name" && dpkg-parsechangelog --show-field Version)" \
      >>"$target/licences/versions"
  done

  # Debian's file asks for PMIx's own dependencies, which its headers do not need.
  sed -i "/^Requires/d; s|=/usr|=$prefix|" "$prefix/lib/$machine-linux-gnu/pkgconfig/pmix.pc"
}

write_toolchain_file() {
  cat <<EOF
set(CMAKE_C_COMPILER "${tools}gcc")
set(CMAKE_CXX_COMPILER "${tools}g++")
set(CMAKE_LIBRARY_ARCHITECTURE $machine-linux-gnu)
set(WHEEL_ROOT "$target")
include("$target/static.cmake")
EOF
  [[ $machine == "$(uname -m)" ]] || cat <<EOF
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR $machine)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-$machine -L "$("${tools}gcc" -print-sysroot)")
EOF
}

# with_cmake <source> <option>...
with_cmake() {
  cmake -S "$1" -B "$1/out" -G Ninja --toolchain "$target/toolchain.cmake" -Wno-dev \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib \
    -DCMAKE_{C,CXX}_COMPILER_LAUNCHER=ccache -DCMAKE_POSITION_INDEPENDENT_CODE=ON \
    -DBUILD_SHARED_LIBS=OFF -DBUILD_TESTING=OFF "${@:2}"
  cmake --build "$1/out" --target install
}

build() {
  local -x CC="ccache ${tools}gcc" AR=${tools}ar RANLIB=${tools}ranlib
  local -x MAKEFLAGS=-j$CMAKE_BUILD_PARALLEL_LEVEL
  # OpenSSL reads no configuration and loads no plugin, since a host's are for another version.
  (cd openssl && ./Configure "linux-$machine" --prefix="$prefix" --libdir=lib -fPIC \
    no-shared no-module no-dso no-engine no-autoload-config no-legacy no-{apps,docs,quic,tests} &&
    make build_libs && make install_dev)
  (cd hwloc && ./configure --host="$machine-linux-gnu" --prefix="$prefix" --with-pic \
    --enable-static --disable-{shared,plugins,io,libxml2,libudev,cairo} CFLAGS=-O2 &&
    make -C hwloc install && make -C include install && make install-hwlocpkgconfigDATA)
  unset CC
  with_cmake libssh2 -DCRYPTO_BACKEND=OpenSSL -DBUILD_EXAMPLES=OFF -DENABLE_ZLIB_COMPRESSION=OFF
  with_cmake fmtlib -DFMT_DOC=OFF -DFMT_TEST=OFF
  with_cmake spdlog -DSPDLOG_FMT_EXTERNAL=ON -DSPDLOG_BUILD_EXAMPLE=OFF -DCMAKE_UNITY_BUILD=ON
  with_cmake highway -DHWY_ENABLE_{CONTRIB,EXAMPLES,TESTS}=OFF
  with_cmake yaml-cpp -DYAML_CPP_BUILD_{CONTRIB,TESTS,TOOLS}=OFF
  with_cmake gloo
}

# Standard output is for the result alone.
exec 3>&1 >&2
mkdir -p "$home"
exec 4>"$home/lock"
flock 4

choose_compiler
update_lists
target=$home/for-glibc-$glibc
prefix=$target/usr
inputs=$(
  cat "$root"/scripts/lib/wheels/{toolchain.sh,static.cmake}
  own_apt --print-uris source "${sources[@]}"
  own_apt --print-uris download "${headers[@]}" "${unshipped[@]}"
)
if [[ ! -e $target/inputs || $(<"$target/inputs") != "$inputs" ]]; then
  say "Building ${sources[*]} for glibc $glibc on $machine. The log is $home/log"
  rm -rf "$target"
  mkdir -p "$target"/{licences,work}
  cp scripts/lib/wheels/static.cmake "$target"
  write_toolchain_file >"$target/toolchain.cmake"
  echo "$glibc" >"$target/glibc"
  trap 'tail -n 30 "$home/log"' EXIT
  (
    cd "$target/work"
    download
    build
  ) &>"$home/log"
  trap - EXIT
  rm -r "$target/work"
  printf '%s\n' "$inputs" >"$target/inputs"
fi
echo "$target" >&3
