#!/usr/bin/env bash
# Runs the tests marked `clients`: other people's programs against unspool. It needs Linux.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/vllm-envs.sh # for `vllm bench serve`

env=.venv-clients
[ -e $env ] || .venv/bin/uv venv --quiet --python .venv/bin/python $env
.venv/bin/uv pip install --quiet --python $env/bin/python -r tests/clients/requirements.txt

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 VLLM_HOST_IP=127.0.0.1
unset PYTHONDONTWRITEBYTECODE
failed=0
.venv/bin/pytest -q -m clients tests/clients/test_evaluations.py "$@" || failed=1
# The agents run commands, so they get a network that has nothing but loopback.
unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - \
    .venv/bin/pytest -q -m clients tests/clients/test_agents.py "$@" || failed=1
exit $failed
