#!/usr/bin/env bash
# Build the images and run tests/system/test_compose.py on them. No image is pulled: the base is made here, from
# Debian's packages and a folder of wheels. That needs Linux, Docker, and root for debootstrap.
# TEST_COMPOSE_TORCH=1 also builds the torch image, which takes about 15 GB, and runs a model in it.
# TEST_COMPOSE names the Compose program, to try another version.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$PWD/.venv/bin/python
root=$PWD/.tools/compose-root
base=unspool-test-base:$$
extra=${TEST_COMPOSE_TORCH:+torch}
wheels=$PWD/.tools/compose-wheels${extra:+-$extra}
sudo=$([ "$(id -u)" = 0 ] || echo sudo)

docker info >/dev/null || { echo "Docker does not answer. Start it, then try again." >&2; exit 1; }

if [ -n "${TEST_COMPOSE:-}" ]; then
    export TEST_COMPOSE
elif docker compose version >/dev/null 2>&1; then
    export TEST_COMPOSE="docker compose"
else
    export TEST_COMPOSE=$PWD/.tools/compose/bin/docker-compose
    if [ ! -x "$TEST_COMPOSE" ]; then
        conda=$(type -P micromamba mamba conda | head -n 1) || true
        "${conda:?Install Docker Compose 2.24 or later, or micromamba.}" \
            create -y -q -p "$PWD/.tools/compose" -c conda-forge docker-compose
    fi
fi

# The one image also stands in for those of Redis, HAProxy, Prometheus and a registry.
packages=python3,python3-venv,redis-server,haproxy,prometheus,docker-registry,ca-certificates
if [ "$(cat "$root.done" 2>/dev/null)" != "$packages" ]; then
    if ! $sudo sh -c 'command -v debootstrap' >/dev/null; then
        $sudo apt-get update -qq
        $sudo apt-get install -y -qq debootstrap
    fi
    $sudo rm -rf "$root"
    mkdir -p "$root"
    $sudo nice debootstrap --variant=minbase --include="$packages" bookworm "$root"
    # As in Redis's own image.
    $sudo chroot "$root" install -d -o redis -g redis /data
    # As in Prometheus's.
    $sudo chroot "$root" install -d -o nobody /prometheus
    echo "$packages" > "$root.done"
fi

requirements=$("$python" -c "
import tomllib
file = tomllib.load(open('pyproject.toml', 'rb'))
extras = file['project']['optional-dependencies']
extra = extras['otel'] + extras.get('$extra', [])
print(*file['build-system']['requires'], *file['project']['dependencies'], *extra, sep='\n')")
# The base's Python is 3.11.2, for which redis-py also needs async-timeout.
nice "$python" -m pip download --quiet --disable-pip-version-check --dest "$wheels/wheels" \
    --python-version 3.11 --only-binary :all: -c constraints.txt \
    -r <(echo "$requirements") async-timeout

trap 'docker rmi "$base" >/dev/null' EXIT
$sudo nice tar -c --exclude './var/cache/apt' -C "$root" . -C "$wheels" wheels |
    docker import --change 'ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels' \
        --change 'ENV PATH=/usr/sbin:/usr/bin' - "$base"
TEST_BASE_IMAGE=$base nice "$python" -m pytest -q -m compose tests/system/test_compose.py "$@"
