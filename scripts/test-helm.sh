#!/usr/bin/env bash
# Run tests/deploy: the chart on a real API server, and the dashboard and the alerts on a real
# Prometheus. Everything listens on loopback, and no cluster of yours is used. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

kubernetes=$PWD/.tools/kubernetes
prometheus=$PWD/.tools/prometheus
export PATH=$PWD/.venv/bin:$PATH:$prometheus/usr/bin

if [ ! -x "$kubernetes/bin/helm" ]; then
    conda=$(type -P micromamba mamba conda | head -n 1) || true
    "${conda:?Install micromamba, mamba or conda.}" create -y -q -p "$kubernetes" -c conda-forge \
        kubernetes-server kubernetes-client kubernetes-helm etcd
fi

# conda-forge's Prometheus has no promtool. Debian's is only unpacked, since installing starts it.
if ! type -P prometheus promtool >/dev/null; then
    type -P apt-get >/dev/null || { echo "Put prometheus and promtool on PATH." >&2; exit 1; }
    mkdir -p "$prometheus"
    (
        cd "$prometheus"
        apt-get download -qq prometheus || { echo "Run apt-get update first." >&2; exit 1; }
        dpkg -x prometheus_*.deb .
        # Later releases of Debian have it in a package of its own.
        [ -x usr/bin/promtool ] || { apt-get download -qq promtool && dpkg -x promtool_*.deb .; }
        rm ./*.deb
    )
fi

PATH=$kubernetes/bin:$PATH pytest -q -m helm tests/deploy "$@"
