#!/usr/bin/env bash
# Installs what the AMD tests need beside the dev extra, into the ignored folder .toolchains/:
#   rocm/   hiprtc 6.3, from conda-forge
#   rocm7/  hiprtc 7.2, from Debian
# The third compiler, clang 22, comes with the dev extra. scripts/with_amd_compiler.sh chooses among them.
# A piece that cannot be installed is skipped with the reason, and so are its tests.
#
# Usage: scripts/install_toolchains.sh [PYTHON]    (default: .venv/bin/python)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${1:-$root/.venv/bin/python}
folder=$root/.toolchains
rocm=hip-runtime-amd=6.3.3

# install NAME VERSION COMMAND...: a stamp marks a finished install, so an interrupted one starts again.
install() {
  local name=$1 version=$2
  shift 2
  [[ $(cat "$folder/$name/.installed" 2>/dev/null) == "$version" ]] && return
  echo "Installing $version into .toolchains/$name"
  rm -rf "${folder:?}/$name"
  if "$@" >"$folder/$name.log" 2>&1; then
    echo "$version" >"$folder/$name/.installed"
  else
    rm -rf "${folder:?}/$name"
    echo "Skipped $name: the install failed. The end of .toolchains/$name.log:"
    tail -n 5 "$folder/$name.log"
  fi
}

if [[ $(uname -sm) != "Linux x86_64" ]]; then
  echo "Skipped hiprtc: it is built for Linux on x86-64, and this is $(uname -sm)."
  exit 0
fi
mkdir -p "$folder"

if conda=$(type -P micromamba || type -P mamba || type -P conda); then
  install rocm "$rocm" "$conda" create -q -y -p "$folder/rocm" --override-channels -c conda-forge "$rocm"
elif [[ ! -e $folder/rocm/.installed ]]; then
  echo "Skipped hiprtc 6.3: it comes from conda-forge, and there is no micromamba, mamba or conda on the PATH."
fi

if type -P apt-get >/dev/null; then
  install rocm7 "hiprtc 7.2 for $("$python" -c 'import sys; print(sys.prefix, sys.version.split()[0])')" \
    "$root/scripts/install_rocm7.sh" "$folder/rocm7" "$python"
else
  echo "Skipped hiprtc 7.2: it comes from Debian, and there is no apt-get on the PATH."
fi
