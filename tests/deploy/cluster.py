"""A Kubernetes control plane on loopback, and a stand-in kubelet that runs pods as processes."""

import asyncio
import base64
import json
import os
import random
import re
import secrets
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from urllib.request import Request, urlopen

import yaml

from tests.support.servers import ROOT, wait_until

CHART = ROOT / "deploy/chart"
ALERTS = CHART / "monitoring/alerts.yaml"
_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,garbagecollector,disruption"
# The operators are not installed, so these stand-ins for their definitions accept any fields.
_CUSTOM_KINDS = [
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
]
_PORTS = iter(random.sample(range(20000, 30000), 10000))


def spare_port():
    """A free port below the range that Linux gives to the cluster's many outgoing connections."""
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")


def run(*command, stdin=None, env=None):
    done = subprocess.run(
        list(map(str, command)), input=stdin, env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def started(log, *command, env=None):
    with log.open("ab") as file:
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.name, log.read_text()[-1500:], sep="\n")  # pytest shows it on a failure


async def eventually(check, timeout=90):
    """Return `check()` once it is true and raises no error. It may block."""
    errors = []

    async def attempt():
        await asyncio.sleep(0.2)
        try:
            return await asyncio.to_thread(check)
        except (AssertionError, OSError) as error:
            errors[:] = [error]

    try:
        return await wait_until(attempt, timeout)
    except TimeoutError:
        raise AssertionError(f"It never became true. Last error: {errors}") from None


def http(url, key=None, body=None):
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    with urlopen(Request(url, body and json.dumps(body).encode(), headers), timeout=60) as reply:
        return reply.read().decode()


def helm_env(folder):
    """None of the developer's own settings, which could name a real cluster."""
    return {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": f"{folder}/kubeconfig"}


def render(folder, values, name="unspool"):
    command = ("helm", "template", name, CHART, "-f-")
    text = run(*command, stdin=json.dumps(values), env=helm_env(folder))
    return list(filter(None, yaml.safe_load_all(text)))


@contextmanager
def control_plane(folder):
    """Yields the environment in which helm and kubectl reach it."""
    env, token, key = helm_env(folder), secrets.token_hex(), folder / "accounts.key"
    etcd, peer, port = (f"http://127.0.0.1:{spare_port()}", spare_port(), spare_port())
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
    with ExitStack() as stack:

        def start(program, options):
            log = folder / f"{program}.log"
            stack.enter_context(started(log, program, *options.split(), env=env))

        start(
            "etcd",
            f"""--data-dir={folder}/etcd --listen-peer-urls=http://127.0.0.1:{peer}
            --listen-client-urls={etcd} --advertise-client-urls={etcd}""",
        )
        start(
            "kube-apiserver",
            f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir={folder}
            --token-auth-file={folder}/tokens.csv --authorization-mode=RBAC
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=10.0.0.0/24""",
        )
        asyncio.run(eventually(lambda: run("kubectl", "get", "--raw=/readyz", env=env)))
        for kind in _CUSTOM_KINDS:
            run("kubectl", "create", "-f-", stdin=json.dumps(_definition(*kind)), env=env)
        run("kubectl", "wait", "--for=condition=Established", "crd", "--all", env=env)
        start(
            "kube-controller-manager",
            f"""--kubeconfig={folder}/kubeconfig --secure-port=0 --leader-elect=false
            --controllers={_CONTROLLERS}""",
        )
        yield env


def _definition(group, version, kind):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Release:
    """The release `unspool`, in a new namespace that admits only restricted pods."""

    def __init__(self, env):
        self._env, self.namespace = env, f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", self.namespace)
        policy = "pod-security.kubernetes.io/enforce=restricted"
        self.kubectl("label", "namespace", self.namespace, policy)

    def kubectl(self, *arguments):
        return run("kubectl", "-n", self.namespace, *arguments, env=self._env)

    def helm(self, *arguments, stdin=None):
        return run("helm", "-n", self.namespace, *arguments, stdin=stdin, env=self._env)

    def apply(self, values):
        self.helm("upgrade", "--install", "unspool", CHART, "-f-", stdin=json.dumps(values))

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-ojson"))

    def all(self, kind, component=None):
        label = f"app.kubernetes.io/component{f'={component}' if component else ''}"
        return json.loads(self.kubectl("get", kind, "-l", label, "-ojson"))["items"]

    def secret(self, name):
        return {
            k: base64.b64decode(v).decode() for k, v in self.get("secret", name)["data"].items()
        }

    def make_secret(self, name, data):
        literals = (f"--from-literal={key}={value}" for key, value in data.items())
        self.kubectl("create", "secret", "generic", name, *literals)


class Node(ExitStack):
    """Runs pods' commands, with folders for their volumes, and free ports on loopback."""

    def __init__(self, release, folder):
        super().__init__()
        self.release, self.folder, self.redis_port = release, folder, spare_port()
        # Workers are told apart by their host names, and a pod's is its name.
        (folder / "sitecustomize.py").write_text(
            "import os, socket\nsocket.gethostname = lambda: os.environ['HOSTNAME']\n"
        )

    async def start(self, component, besides=()):
        """Start a pod of this component, as soon as its controller has made one."""
        names = [pod.name for pod in besides]

        def pods():
            found = self.release.all("pods", component)
            return [pod for pod in found if pod["metadata"]["name"] not in names]

        return Pod(self, (await eventually(pods))[0]).start()


class Pod:
    def __init__(self, node, manifest):
        self._node, self.name, self.spec = node, manifest["metadata"]["name"], manifest["spec"]
        (self.container,) = self.spec["containers"]
        self.port = spare_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._local = {
            "unspool-redis:": "127.0.0.1:",
            "bind * -::*": "bind 127.0.0.1",
            "0.0.0.0": "127.0.0.1",
            "6379": str(node.redis_port),
            "8000": str(self.port),
        }
        self._mount_volumes()
        self._env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(node.folder)}
        self._env |= {"HOSTNAME": self.name, "HOME": str(node.folder)}
        for variable in self.container.get("env", []):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                value = node.release.secret(source["name"])[source["key"]]
            else:
                value = self._localized(variable["value"])
            self._env[variable["name"]] = value

    def _mount_volumes(self):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            folder = self._node.folder / self.name / mount["name"]
            folder.mkdir(parents=True)
            self._local[mount["mountPath"]] = str(folder)
            if secret := volumes[mount["name"]].get("secret"):
                for key, value in self._node.release.secret(secret["secretName"]).items():
                    (folder / key).write_text(value)

    def _localized(self, text):
        pattern = "|".join(map(re.escape, self._local))
        return re.sub(pattern, lambda match: self._local[match[0]], text)

    def start(self):
        command = map(self._localized, self.container["command"] + self.container.get("args", []))
        log = self._node.folder / f"{self.name}.log"
        self.process = self._node.enter_context(started(log, *command, env=self._env))
        return self

    def passes(self, probe):
        try:
            self._act(self.container[probe])
        except (AssertionError, OSError):
            return False
        return True

    def _act(self, action):
        if "exec" in action:
            run(*map(self._localized, action["exec"]["command"]), env=self._env)
            return
        target = action.get("httpGet") or action["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        port = int(self._localized(str(ports[target["port"]])))
        if "httpGet" in action:
            http(f"http://127.0.0.1:{port}{target['path']}")
        else:
            socket.create_connection(("127.0.0.1", port)).close()

    async def healthy(self):
        for name in (name for name in self.container if name.endswith("Probe")):
            await eventually(lambda name=name: self._act(self.container[name]) is None)
        assert self.process.poll() is None

    async def stop(self):
        """As the kubelet does: the hook, whatever becomes of it, and then SIGTERM.

        Returns whether it ended cleanly. A drained worker may get the signal while Python exits.
        """
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            command = map(self._localized, hook["exec"]["command"])
            await (await asyncio.create_subprocess_exec(*command, env=self._env)).wait()
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, 30) in (0, -signal.SIGTERM)
