"""A real Kubernetes control plane on loopback: etcd, API server, controllers and scheduler."""

import base64
import json
import os
import secrets
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from kubernetes.dynamic.exceptions import ConflictError, NotFoundError

from hack.kubectl import CommandError, Kubectl, Manifest
from hack.paths import CLUSTER, prepared
from hack.processes import Process, free_port, wait_for
from moetune._base.kubernetes import connect
from moetune_operator._kube.client import Api

NAMESPACE = "moetune-system"
_AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        # The controller renews its Lease at a fixed pace, whatever else it does.
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "userGroups": [f"system:serviceaccounts:{NAMESPACE}"]},
    ],
}


class ControlPlane:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder, self._cleanup = folder, cleanup
        self._programs = prepared(CLUSTER / "bin")
        self._port, etcd, peer = free_port(), free_port(), free_port()
        self._make_keys()
        token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        admin = self._kubeconfig("admin", token)
        path = f"{self._programs}:{os.environ['PATH']}"
        self.kubectl = Kubectl({"KUBECONFIG": str(admin), "PATH": path, "HOME": str(folder)})

        clients, peers = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}"
        self._start(
            "etcd",
            f"--listen-client-urls={clients} --advertise-client-urls={clients}",
            f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers} --data-dir=etcd --unsafe-no-fsync",
        )
        (folder / "audit-policy.json").write_text(json.dumps(_AUDIT))
        self._api_flags = (
            "--audit-policy-file=audit-policy.json --audit-log-path=audit.log",
            "--audit-log-maxsize=10000",
            f"--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={self._port}",
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24 --authorization-mode=RBAC",
            "--tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=tls.key --service-account-signing-key-file=tls.key",
        )
        self.start_api_server()
        self.api, self._client = Api(admin), connect(admin)
        common = f"--kubeconfig={admin.name} --secure-port=0 --leader-elect=false"
        self._start(
            "kube-controller-manager",
            common,
            "--kube-api-qps=100 --kube-api-burst=200",
            "--service-account-private-key-file=tls.key --root-ca-file=tls.crt",
            "--flex-volume-plugin-dir=flex --node-monitor-grace-period=24h",  # No node has a pulse.
        )
        self._start("kube-scheduler", common)
        wait_for("the controllers", lambda: self._answers("get", "serviceaccount", "default"))

    def start_api_server(self, *flags: str) -> None:
        self.api_server = self._start("kube-apiserver", *self._api_flags, *flags)
        wait_for("the API server", lambda: self._answers("get", "--raw", "/readyz"))

    def operator_calls(self) -> list[Manifest]:
        """Return all that moetune has asked of the API server, from that server's own log."""
        with (self.folder / "audit.log").open() as log:
            calls = (json.loads(line) for line in log if line.endswith("\n"))
            return [{"verb": call["verb"], **call.get("objectRef", {})} for call in calls]

    def operator_writes(self) -> list[Manifest]:
        return [c for c in self.operator_calls() if c["verb"] not in ("get", "list", "watch")]

    def webhook_calls(self) -> int:
        """Return how often the API server has called the webhook, by its own count."""
        lines = self.kubectl("get", "--raw", "/metrics").splitlines()
        counts = (line for line in lines if line.startswith("apiserver_admission_webhook_request_"))
        return sum(int(line.split()[-1]) for line in counts if "pods.moetune.dev" in line)

    def remove_pod(self, metadata: Manifest) -> None:
        """Delete a pod at once, as its kubelet does once its containers have ended."""
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**metadata)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
        with suppress(NotFoundError, ConflictError):
            self._client.request("delete", path, body=options)

    def kubeconfig_of(self, namespace: str, account: str) -> Path:
        """Return a kubeconfig with a service account's rights, and no more."""
        token = self.kubectl("create", "token", "-n", namespace, account, "--duration=24h")
        return self._kubeconfig(f"{namespace}.{account}", token.strip())

    def _kubeconfig(self, name: str, token: str) -> Path:
        server = f"https://127.0.0.1:{self._port}"
        certificate = base64.b64encode((self.folder / "tls.crt").read_bytes()).decode()
        cluster = {"server": server, "certificate-authority-data": certificate}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "user", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "user"}}],
            "current-context": "local",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def _make_keys(self) -> None:
        request = (
            "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=local "
            "-keyout tls.key -out tls.crt -addext subjectAltName=IP:127.0.0.1"
        )
        command = [str(self._programs / "openssl"), *request.split()]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def _start(self, program: str, *flags: str) -> Process:
        command = [str(self._programs / program), *" ".join(flags).split()]
        process = Process(command, self.folder / f"{program}.log")
        self._cleanup.callback(process.stop)
        return process

    def _answers(self, *args: str) -> bool:
        try:
            return bool(self.kubectl(*args))
        except CommandError:
            return False
