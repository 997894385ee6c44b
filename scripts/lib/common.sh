# Settings and helpers for every script. Source it first: it also changes to the checkout's root.
# shellcheck shell=bash disable=SC2034 # The scripts use the variables.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
root=$(pwd -P)
cd "$root"
venv=$root/.venv
# The system's interpreter, unlike one in somebody's home, works for every local user.
python=${ROUNDEL_PYTHON:-/usr/bin/python3}
# The package, the C++ tests and clang-tidy all use this one tree.
release_build=$root/build/release

# Caches are outside the checkout and independent of its path, so that a fresh clone reuses them.
if [[ $EUID == 0 ]]; then
  cache=${ROUNDEL_CACHE_DIR:-/var/cache/roundel}
else
  cache=${ROUNDEL_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/roundel}
fi
export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
export UV_CACHE_DIR=${UV_CACHE_DIR:-$cache/uv}
# Use the system's certificates, as pip and apt do behind a site's proxy.
export UV_SYSTEM_CERTS=1
# Otherwise every rank compiles PyTorch's modules anew wherever it cannot write the result.
export UV_COMPILE_BYTECODE=1
uv=$cache/uv-program/bin/uv

# Run one compiler per core. Ninja's default of two more only adds memory pressure.
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-$(nproc)}

say() { printf '==> %s\n' "$*"; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

as_root() {
  if [[ $EUID == 0 ]]; then
    "$@"
  else
    command -v sudo >/dev/null || die "there is no sudo. Have root run: $*"
    sudo "$@"
  fi
}

# install_system_packages <list>...: installs the missing Debian packages that these files list.
install_system_packages() {
  [[ ${ROUNDEL_SKIP_SYSTEM_PACKAGES:-0} == 0 ]] || return 0
  local wanted missing=() package
  read -ra wanted <<<"$(sed 's/#.*//' "$@" | tr '\n' ' ')"
  local by_hand="then run this again with ROUNDEL_SKIP_SYSTEM_PACKAGES=1"
  command -v apt-get >/dev/null ||
    die "this system has no apt. Install its equivalents of ${wanted[*]}, $by_hand."

  local installed
  installed=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n')
  for package in "${wanted[@]}"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  [[ $EUID == 0 ]] || command -v sudo >/dev/null ||
    die "there is no sudo. Have root install ${missing[*]}."
  say "Installing system packages: ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}" ||
    die "apt could not install ${missing[*]}. Provide them by other means, $by_hand."
}

install_uv() {
  [[ ! -x $uv ]] || return 0
  say "Installing uv into ${uv%/bin/uv}"
  "$python" -m venv "${uv%/bin/uv}"
  "${uv%/uv}/pip" install --quiet uv
}

# Starting the test cluster needs root, though its jobs run as a normal user.
lab_python() { as_root env PYTHONPATH=tests/cluster PYTHONDONTWRITEBYTECODE=1 "$venv/bin/python" "$@"; }

# install_torch <python> <requirement>: without a GPU, installs the CPU build, a tenth of the size.
install_torch() {
  if [[ ! -e /dev/nvidiactl ]]; then
    say "Installing $2, the CPU build"
    UV_HTTP_RETRIES=0 "$uv" pip install --quiet --python "$1" --torch-backend=cpu "$2" \
      2>/dev/null && return
    say "The CPU build cannot be had from here"
  fi
  say "Installing $2, the default build (a few GB)"
  "$uv" pip install --quiet --python "$1" "$2"
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

# create_from_conda_forge <folder> <package>...: fails if no conda client is installed.
create_from_conda_forge() {
  local conda
  conda=$(find_conda) || return
  say "Installing ${*:2} from conda-forge into $1"
  "$conda" create --quiet --yes --prefix "$1" --override-channels -c conda-forge "${@:2}"
} >&2

# install_julia <version>: prints the program's path.
install_julia() {
  local folder=$cache/julia-$1
  [[ -x $folder/bin/julia ]] || create_from_conda_forge "$folder" "julia=$1" || return
  echo "$folder/bin/julia"
}
