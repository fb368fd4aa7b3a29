#!/bin/sh
# Install redis-server from the system's package manager, unless 7.0 or later is there already.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
is_recent() { has redis-server && ! redis-server --version | grep -q ' v=[0-6]\.'; }
is_recent && exit 0

sudo=""
[ "$(id -u)" = 0 ] || sudo="sudo"

if ! has redis-server && has apt-get && { [ -z "$sudo" ] || has sudo; }; then
    echo "redis-server is missing. Installing it with apt-get."
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif ! has redis-server && has brew; then
    echo "redis-server is missing. Installing it with Homebrew."
    brew install redis
fi
is_recent && exit 0

for conda in micromamba mamba conda; do
    if has $conda; then
        echo "redis-server 7 is missing. Installing it from conda-forge into .tools/redis."
        $conda create -y -q -p "$PWD/.tools/redis" -c conda-forge redis-server
        exit 0
    fi
done
echo "unspool needs redis-server 7.0 or later on PATH. Install it, then run this again." >&2
exit 1
