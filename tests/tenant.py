"""A user of one namespace, for the tests that have a cluster."""

import json

from hack.processes import wait_for
from tests.samples import IMAGE


class Tenant:
    def __init__(self, kubectl, namespace):
        self.namespace, self._kubectl = namespace, kubectl
        # Under the strictest level, so that every test also shows that our pods pass it.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": namespace, "labels": labels}
        kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        wait_for("the namespace's account", lambda: self.items("serviceaccounts"))

    def kubectl(self, *args):
        return self._kubectl("-n", self.namespace, *args)

    def get(self, *args):
        return self._kubectl.get("-n", self.namespace, *args)

    def items(self, *args):
        return self.get(*args)["items"]

    def apply(self, manifest, *args):
        return self._kubectl.apply(manifest, "-n", self.namespace, *args)

    def admit(self, pod):
        """The pod as the API server would store it, and the warnings."""
        done = self.apply(pod, "--dry-run=server", "-o", "json")
        return json.loads(done.stdout), done.stderr

    def patch(self, *target, **patch):
        self._kubectl.patch("-n", self.namespace, *target, patch=patch)

    def add_model(self, config):
        self.kubectl(
            "create", "configmap", "model", f"--from-literal=config.json={json.dumps(config)}"
        )
        return {"configMapRef": {"name": "model"}}

    def job(self, name):
        return self.get("mtj", name)

    def status(self, name="qwen3"):
        return self.job(name).get("status", {})

    def wait(self, check, name="qwen3", seconds=60):
        """The status, once it is of the current spec and passes the check."""

        def passing():
            job = self.job(name)
            status = job.get("status", {})
            current = status.get("observedGeneration") == job["metadata"]["generation"]
            return status if current and check(status) else None

        try:
            return wait_for("a status", passing, seconds)
        except TimeoutError:
            raise AssertionError(json.dumps(self.status(name), indent=1)) from None

    def wait_until(self, kind, name="qwen3", **how):
        return self.wait(lambda status: condition(status, kind)["status"] == "True", name, **how)

    def wait_because(self, reason, name="qwen3", **how):
        return self.wait(lambda status: condition(status, "Ready")["reason"] == reason, name, **how)


def condition(status, kind):
    return next(each for each in status["conditions"] if each["type"] == kind)


def workload(kind="Deployment", image=IMAGE, job="qwen3", name="server", **pod):
    server = serving_pod(image, job)
    labels = server["metadata"]["labels"] | {"app": name}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": server["spec"]["containers"]} | pod,
    }
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def serving_pod(image=IMAGE, job="qwen3", **container):
    restricted = {
        "runAsNonRoot": True,
        "runAsUser": 2000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    server = {"name": "vllm", "image": image, "securityContext": restricted} | container
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "server", "labels": {"moetune.dev/job": job} if job else {}},
        "spec": {"restartPolicy": "Never", "containers": [server]},
    }
