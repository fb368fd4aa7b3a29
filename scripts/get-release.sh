#!/usr/bin/env bash
# Install release 200020a from this repository's history, and print its folder.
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
        -c "$folder/source/constraints.txt" "$folder/source" psutil
fi
echo "$folder"
