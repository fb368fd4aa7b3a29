#!/usr/bin/env bash
# Install the release that stored format 1 from this repository's history, and run tests/system/
# test_upgrade.py, in which today's code finishes what that release began. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=200020a
folder=$PWD/.tools/release-$commit
if [ ! -x "$folder/venv/bin/unspool" ]; then
    git cat-file -e "$commit^{commit}" || { echo "Fetch the whole history first." >&2; exit 1; }
    rm -rf "$folder"
    mkdir -p "$folder/source"
    git archive "$commit" | tar -x -C "$folder/source"
    .venv/bin/uv venv --quiet --python .venv/bin/python "$folder/venv"
    .venv/bin/uv pip install --quiet --python "$folder/venv" \
        -c "$folder/source/constraints.txt" "$folder/source"
fi
TEST_OLD_RELEASE=$folder/venv/bin .venv/bin/pytest -q -m upgrade tests/system/test_upgrade.py "$@"
