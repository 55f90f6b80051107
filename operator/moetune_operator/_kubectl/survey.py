"""Lists the servers in manifests or in a cluster, with what can be told of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from moetune._base.errors import MoetuneError
from moetune._formats.arguments import Role
from moetune._planning.server_args import ServerArgs
from moetune_operator._injection.pod_facts import ContainerFacts, PodFacts
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.workloads import as_created
from moetune_operator._resource.names import JOB_LABEL, Manifest

Row = dict[str, Any]
_NO_SERVER = ("initContainers", "ephemeralContainers", "metadata", "status")


def in_manifests(documents: Iterable[Any]) -> list[Row]:
    rows = []
    for document in documents:
        if isinstance(document, list):
            rows += in_manifests(document)
        elif isinstance(document, dict):
            is_list = isinstance(document.get("items"), list)
            rows += in_manifests(document["items"]) if is_list else _in_object(document)
    return rows


def in_pods(pods: Iterable[Manifest]) -> list[tuple[Row, tuple[str, ServingPod]]]:
    """Return a row for each distinct server of each workload, with one pod and its namespace."""
    found = [(body["metadata"]["namespace"], ServingPod.of(body)) for body in pods]
    serving = [(namespace, pod) for namespace, pod in found if pod]
    leaders = {
        (ns, pod.group.name): pod for ns, pod in serving if pod.group and pod.group.is_leader
    }
    rows: dict[str, tuple[Row, tuple[str, ServingPod]]] = {}
    for namespace, pod in serving:
        leader = pod.group and leaders.get((namespace, pod.group.name))
        whole = pod.led_by(leader) if leader else pod
        container = whole.serving
        if container.server.args or container.has_gpu:
            row = _row(pod.owner, container) | {"namespace": namespace}
            rows.setdefault(str(row), (row | {"pods": 0}, (namespace, whole)))[0]["pods"] += 1
    return list(rows.values())


def _in_object(body: Manifest) -> list[Row]:
    metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
    name = f"{body.get('kind') or 'Object'}/{metadata.get('name') or ''}".rstrip("/")
    try:
        return _rows(name, body)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MoetuneError(f"{name[:100]} has a pod template that is not valid: {error}.") from None


def _rows(name: str, body: Manifest) -> list[Row]:
    templates = [(path, _serving(each, body), each) for path, each in _templates(body, ())]
    leaders = [each for path, each, _ in templates if _role(path) == "leader"]
    rows = []
    for path, container, template in templates:
        if leaders and _role(path) == "worker":
            server = container.server.filled_from(leaders[0].server.args)
            container = replace(container, server=server)
        is_labelled = JOB_LABEL in ((template.get("metadata") or {}).get("labels") or ())
        if container.server.args or container.has_gpu or is_labelled or _role(path):
            rows.append(_row(name, container) | {"path": ".".join(path)})
    return rows


def _templates(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Manifest]]:
    """Yield whatever looks like a pod template or a container, in a resource of any kind."""
    if isinstance(node, list):
        for index, each in enumerate(node):
            yield from _templates(each, (*path, str(index)))
    elif isinstance(node, dict):
        spec = node["spec"] if isinstance(node.get("spec"), dict) else node
        if isinstance(spec.get("containers"), list) and spec["containers"]:
            yield path, {"metadata": node.get("metadata") or {}, "spec": spec}
        elif any(isinstance(node.get(key), list) for key in ("command", "args")):
            yield path, {"spec": {"containers": [node]}}
        else:
            for key, each in node.items():
                if key not in _NO_SERVER:
                    yield from _templates(each, (*path, str(key)))


def _serving(template: Manifest, body: Manifest) -> ContainerFacts:
    def as_text(container: Manifest) -> Manifest:
        """YAML reads a bare 4 or true as another type than the text that was meant."""
        lines = {key: list(map(str, container.get(key) or ())) for key in ("command", "args")}
        env = [
            each | {"value": str(each.get("value") or "")} for each in container.get("env") or ()
        ]
        return {"name": ""} | {k: v for k, v in container.items() if v} | lines | {"env": env}

    spec = {key: value for key, value in template["spec"].items() if value is not None}
    spec["containers"] = list(map(as_text, spec["containers"]))
    annotations = (template.get("metadata") or {}).get("annotations")
    return PodFacts.of(as_created(spec, body), annotations).serving


def _role(path: Sequence[str]) -> str | None:
    if {"leaderTemplate", "headGroupSpec"}.intersection(path):
        return "leader"
    return "worker" if {"workerTemplate", "workerGroupSpecs"}.intersection(path) else None


def _row(name: str, container: ContainerFacts) -> Row:
    server = container.server
    args = server.args or ServerArgs("vllm", is_complete=False)
    lora = args.is_on(Role.LORA)
    facts = {
        "engine": server.args and server.args.engine,
        "model": container.hub_name or args.model,
        "tp": args.number(Role.TENSOR),
        "dp": args.number(Role.DATA),
        "pcp": args.number(Role.PREFILL_CONTEXT),
        "ep": args.is_expert_parallel,
        "dtype": args.get(Role.DTYPE),
        "quantization": args.get(Role.QUANTIZATION),
        "moe_backend": args.moe_backend,
        "all2all_backend": args.get(Role.ALL_TO_ALL),
        "lora": None if server.mentions_lora and not lora else lora,
    }
    unknown = [field for field, value in facts.items() if value is None]
    shown = {field: None if value in ("", "auto") else value for field, value in facts.items()}
    flags = {"args": list(args.words()), "variables": dict(server.variables), "unknown": unknown}
    return {"name": name, "container": container.name, "image": container.image} | shown | flags
