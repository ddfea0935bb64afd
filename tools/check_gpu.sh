#!/usr/bin/env bash
# Checks the cuda back end on an NVIDIA GPU and then times it, without a network.
#   tools/check_gpu.sh [MODEL [BENCHMARK'S FLAGS...]]
# MODEL is a directory, or a hub name that has been downloaded. By default it has T5-Small's shape and random
# weights. Needs torch, triton, transformers and the light install's packages.
# With TRITON_INTERPRET=1 it is a rehearsal on the CPU, with a tiny model.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export TRITON_INTERPRET=${TRITON_INTERPRET:-0} HF_HUB_OFFLINE=1 ORT_DISABLE_TELEMETRY=1 PYTHONPATH=$root

[[ $TRITON_INTERPRET == 1 ]] || nvidia-smi
exec "${PYTHON:-python}" -m tools.benchmarking.gpu_check "$@"
