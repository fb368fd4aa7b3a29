#!/usr/bin/env bash
# Run tests/system/test_upgrade.py, in which today's code finishes what the release that stored
# format 1 began. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$(bash scripts/get-release.sh)
TEST_OLD_RELEASE=$folder/venv/bin .venv/bin/pytest -q -m upgrade tests/system/test_upgrade.py \
    tests/soak/test_soak.py "$@"
