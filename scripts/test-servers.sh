#!/usr/bin/env bash
# Run the tests that face Redis on Redis 8 and on Valkey, both from conda-forge.
# Arguments go to pytest, in place of the usual list.
set -euo pipefail
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- tests/test_client.py tests/test_pipeline.py tests/durability tests/soak \
    tests/topologies tests/batch tests/test_operations.py tests/gateway/test_{chat,chat_faults,jobs}.py

failed=0
for server in "redis-8 redis-server 8" "valkey valkey-server 8"; do
    read -r folder package oldest <<<"$server"
    export TEST_REDIS_SERVER=$PWD/.tools/$folder/bin/$package
    if [ ! -x "$TEST_REDIS_SERVER" ]; then
        conda=$(type -P micromamba mamba conda | head -n 1) || true
        "${conda:?Install micromamba, mamba or conda.}" \
            create -y -q -p "$PWD/.tools/$folder" -c conda-forge "$package>=$oldest"
    fi
    "$TEST_REDIS_SERVER" --version
    .venv/bin/python -m pytest -q "$@" || failed=1
done
exit $failed
