#!/usr/bin/env bash
# Runs the tests marked `vllm` on real vLLM, on the CPU.
# Usage: test-vllm.sh [0.32] [0.35] [upstream]   (by default, all three)
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/vllm-envs.sh

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
unset PYTHONDONTWRITEBYTECODE # without cached bytecode, each start takes minutes

run() { .venv-vllm/bin/python -m pytest -q -m vllm tests/engines tests/system/test_vision.py "$@"; }

[ $# -gt 0 ] || set -- 0.32 0.35 upstream
failed=0
for part in "$@"; do
    echo "== $part"
    case $part in
    0.32) run -k 'not upstream' || failed=1 ;;
    0.35)
        # Its GPU model runner, with Triton's kernels interpreted.
        PYTHONPATH=$PWD/.venv-vllm-0.35 VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 \
            CUDA_VISIBLE_DEVICES='' run -k 'not upstream' || failed=1
        ;;
    upstream) run -k upstream || failed=1 ;;
    *) echo "Unknown part: $part. Choose from 0.32, 0.35 and upstream." >&2 && exit 2 ;;
    esac
done
exit $failed
