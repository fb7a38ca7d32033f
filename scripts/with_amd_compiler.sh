#!/usr/bin/env bash
# Runs Python so that it, and every process that it starts, builds AMD kernels with one compiler.
#
# Usage: scripts/with_amd_compiler.sh hiprtc-6.3|hiprtc-7.2|clang ARGUMENTS...
#        scripts/with_amd_compiler.sh hiprtc-7.2 -m dispatcher compile fmha_fp16 --arch gfx950
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${DISPATCHER_PYTHON:-$root/.venv/bin/python}
case ${1:-} in
  hiprtc-6.3) export ROCM_PATH=$root/.toolchains/rocm ;;
  hiprtc-7.2) export ROCM_PATH=$root/.toolchains/rocm7 && python=$ROCM_PATH/python/bin/python ;;
  clang) ;;
  *) echo "The compiler is '${1:-}'; expected hiprtc-6.3, hiprtc-7.2 or clang." >&2 && exit 2 ;;
esac
if [[ $1 != clang && ! -e $ROCM_PATH/.installed ]]; then
  echo "$1 is not installed: run scripts/install_toolchains.sh." >&2 && exit 2
fi
DISPATCHER_HIP_COMPILER=${1%-*} exec "$python" "${@:2}"
