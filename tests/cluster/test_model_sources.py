"""The real planning pod reads a model from a claim, a mirror or through a proxy."""

import json

from tests.hub import serve_hub
from tests.samples import QWEN, SHAPE, work_of, write_json
from tests.tenant import condition

NOWHERE = "http://127.0.0.1:1"


def test_a_model_on_a_claim(cluster, user, tmp_path):
    write_json(tmp_path / "my models" / "qwen" / "config.json", QWEN)
    size = {"storage": "1Gi"}
    common = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    head = {"apiVersion": "v1", "metadata": {"name": user.namespace}}
    volume = common | {"capacity": size, "hostPath": {"path": str(tmp_path)}}
    cluster.kubectl.apply(head | {"kind": "PersistentVolume", "spec": volume})
    claim = common | {"resources": {"requests": size}, "volumeName": user.namespace}
    user.apply(head | {"kind": "PersistentVolumeClaim", "spec": claim})
    # Away from the node whose pods nobody runs, since a claim's pod tolerates GPU taints.
    cluster.kubectl("cordon", "manual")
    try:
        user.apply_manual("gpu", model={"claim": {"name": user.namespace, "path": "absent"}})
        message = user.wait_because("PlanFailed")["message"]
        assert message == f"There is no absent in the claim {user.namespace}."
        user.edit(model={"claim": {"path": "/my models/qwen/"}})
        assert work_of(user.pod_of(placed=False)).shapes == (SHAPE,)
    finally:
        cluster.kubectl("uncordon", "manual")


def test_a_mirror_with_a_private_authority_is_retried_until_it_is_trusted(cluster, user):
    certificate = cluster.folder / "tls.crt"
    with serve_hub(certificate, cluster.folder / "tls.key") as mirror:
        user.apply_manual("gpu", model={"name": "acme/moe", "hub": {"endpoint": mirror}})
        status = user.wait(lambda status: "certificate verify failed" in status["message"])
        assert condition(status, "Ready")["reason"] in ("Retrying", "Planning")
        as_from_windows = "\ufeff" + certificate.read_text().replace("\n", "\r\n")
        user.kubectl("create", "configmap", "ca", f"--from-literal=ca.crt={as_from_windows}")
        user.edit(model={"hub": {"caConfigMapRef": {"name": "ca"}}})
        assert work_of(user.pod_of()).shapes == (SHAPE,)


def test_a_proxy_is_for_the_hub_alone(user, hub):
    user.apply_manual("gpu", model={"name": "acme/moe", "hub": {"endpoint": NOWHERE, "proxy": hub}})
    assert "PROXY" not in json.dumps(user.pod_of())
