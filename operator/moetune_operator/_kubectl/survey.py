"""Lists the servers in manifests or in a cluster, with what can be told of each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from kubernetes.dynamic.exceptions import ForbiddenError, NotFoundError

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.errors import MoetuneError
from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES
from moetune._planning.command_line import KSERVE_FOLDER, UNKNOWN_FLAGS
from moetune._planning.server_args import ServerArgs
from moetune_operator._injection.pod_facts import ContainerFacts, PodFacts, describing
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.client import Api
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import as_created
from moetune_operator._policies.assessment import gpu_types
from moetune_operator._resource.names import JOB_LABEL, Manifest
from moetune_operator._servers.config_maps import ConfigMaps
from moetune_operator._servers.model_source import HUB_ADDRESS
from moetune_operator._servers.placement import Placement

_NO_SERVER = ("initContainers", "ephemeralContainers", "metadata", "status")
_LEADERS, _WORKERS = {"leaderTemplate", "headGroupSpec"}, {"workerTemplate", "workerGroupSpecs"}
_ASK_CLUSTER = "Its controller completes it, so survey the cluster."


class Row(dict[str, Any]):
    """A server's fields as `--json` prints them. Its attributes are for its assessment."""

    container: ContainerFacts
    config_maps: ConfigMaps | None = None


class _Template(NamedTuple):
    path: tuple[str, ...]
    body: Manifest
    replicas: int
    is_part: bool  # of a pod, which a controller completes


def in_manifests(documents: Iterable[Any]) -> list[Row]:
    objects, rows, errors = list(_objects(documents)), [], []
    config_maps = [each for each in objects if each.get("kind") == "ConfigMap"]
    for body in objects:
        name = f"{body.get('kind') or 'Object'}/{_metadata(body).get('name') or ''}".rstrip("/")
        try:
            rows += _rows(name, body, partial(_data, config_maps, _metadata(body).get("namespace")))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            errors.append(f"{name[:100]} has a pod template that is not valid: {error}.")
            if _names_engine(body):
                rows.append(
                    _row(name, ContainerFacts("", ""), advice=errors[-1], gpus=0, gpu_types=[])
                )
    if errors and not rows:
        raise MoetuneError(errors[0])
    return rows


def _objects(documents: Iterable[Any]) -> Iterator[Manifest]:
    for document in documents:
        items = document.get("items") if isinstance(document, dict) else document
        if isinstance(items, list):
            yield from _objects(items)
        elif isinstance(document, dict):
            yield document


def _metadata(body: Manifest) -> Manifest:
    return body["metadata"] if isinstance(body.get("metadata"), dict) else {}


def _data(config_maps: Sequence[Manifest], namespace: Any, name: str) -> dict[str, str] | None:
    """Return a ConfigMap's data, unless the manifests have none of that name, or several."""
    found = [
        each.get("data") or {}
        for each in config_maps
        if _metadata(each).get("name") == name
        if not namespace or _metadata(each).get("namespace") in (namespace, None)
    ]
    is_one = found and found.count(found[0]) == len(found)
    return {str(key): _text(value) for key, value in found[0].items()} if is_one else None


def in_cluster(api: Api, namespace: str) -> list[Row]:
    """Return a row for each distinct server of each workload."""
    data_of = lru_cache(maxsize=64)(api.data_of)

    @cache
    def annotations(kind: str) -> dict[tuple[str, str], dict[str, str]]:
        with suppress(ForbiddenError, NotFoundError):
            every = (each["metadata"] for each in api.scan(kind, namespace))
            return {(m["namespace"], m["name"]): describing(m.get("annotations")) for m in every}
        return {}

    def read(space: str, body: Manifest) -> tuple[str, ServingPod | None]:
        if (pod := ServingPod.of(body, partial(data_of, space))) and pod.workload:
            notes = annotations(pod.workload[0]).get((space, pod.workload[1]), {})
            pod = replace(pod, workload_annotations=notes)
        return space, pod

    pods = filter(ServingPod.may_serve, api.scan("Pod", namespace, f"!{OWNER_LABEL}"))
    found = (read(body["metadata"]["namespace"], body) for body in pods)
    serving = [(space, pod) for space, pod in found if pod]
    leaders = {
        (ns, pod.group.name): pod for ns, pod in serving if pod.group and pod.group.is_leader
    }
    servers: dict[str, tuple[Row, list[ServingPod]]] = {}
    for space, pod in serving:
        leader = pod.group and leaders.get((space, pod.group.name))
        container = (pod.led_by(leader) if leader else pod).serving
        if _may_serve(container) or (pod.job and container.server.args):
            row = _row(pod.owner, container, namespace=space)
            row.config_maps = partial(data_of, space)
            servers.setdefault(str(row), (row, []))[1].append(pod)
    nodes: dict[str, Node] = {}
    with suppress(ForbiddenError):
        nodes = {each["metadata"]["name"]: Node.of(each) for each in api.scan("Node")}
    for row, own in servers.values():
        used = (nodes[pod.node].gpu_type for pod in own if pod.node in nodes)
        types = sorted({each[1] for each in used if each})
        row.update(pods=len(own), gpus=sum(pod.facts.serving.gpus for pod in own))
        row["gpu_types"] = types or gpu_types([own[-1].facts.placement], nodes.values())
    return [row for row, _ in servers.values()]


def _rows(name: str, body: Manifest, config_maps: ConfigMaps) -> list[Row]:
    found = [(each, *_serving(each, body, config_maps)) for each in _templates(body)]
    leaders = [container for each, container, _ in found if _LEADERS.intersection(each.path)]
    rows = []
    for (path, template, replicas, _), container, is_whole in found:
        if leaders and _WORKERS.intersection(path):
            server = container.server.filled_from(leaders[0].server.args)
            container = replace(container, server=server)
        is_labelled = JOB_LABEL in (_metadata(template).get("labels") or ())
        is_meant = not (is_whole or container.server.is_other) and _names_engine(template)
        if _may_serve(container) or is_meant or is_labelled or {*path} & (_LEADERS | _WORKERS):
            hub = {each[1] for each in HUB_ADDRESS.finditer("" if is_whole else str(body))}
            if len(hub) == 1 and _row(name, container)["model"] in (None, KSERVE_FOLDER):
                container = replace(container, hub_name=hub.pop())
            row = _row(name, container, path=".".join(path), gpus=container.gpus * replicas)
            row.update({"advice": _ASK_CLUSTER} if row["unknown"] and not is_whole else {})
            row["gpu_types"] = gpu_types([Placement.of(_valid_spec(template))], ())
            row.config_maps = config_maps
            rows.append(row)
    return rows


def _valid_spec(template: Manifest) -> Manifest:
    spec = {key: value for key, value in template["spec"].items() if value is not None}
    return spec | {"containers": list(map(_as_valid, spec["containers"]))}


def _names_engine(part: Manifest) -> bool:
    return any(engine in str(part).lower() for engine in ENGINES)


def _may_serve(container: ContainerFacts) -> bool:
    """An engine's name alone is also in those of its routers and tools."""
    return not container.server.is_other and (container.has_gpu or container.server.is_launched)


def _templates(node: Any, path: tuple[str, ...] = (), pods: int = 1) -> Iterator[_Template]:
    """Yield whatever looks like a pod template or a container, in a resource of any kind."""
    if isinstance(node, list):
        for index, each in enumerate(node):
            yield from _templates(each, (*path, str(index)), pods)
    elif isinstance(node, dict):
        spec = node["spec"] if isinstance(node.get("spec"), dict) else node
        if isinstance(spec.get("containers"), list) and spec["containers"]:
            yield _Template(path, {"spec": spec} if spec is node else node, pods, spec is node)
        elif any(isinstance(node.get(key), list) for key in ("command", "args")) or (
            "storageUri" in node
        ):
            yield _Template(path, {"spec": {"containers": [node]}}, pods, is_part=True)
        else:
            for key, each in node.items():
                if key not in _NO_SERVER:
                    yield from _templates(each, (*path, str(key)), pods * _replicas(node, key))


def _replicas(node: Manifest, key: str) -> int:
    count = node.get("replicas", node.get("minReplicas"))
    if key == "workerTemplate" and isinstance(node.get("size"), int):
        count = node["size"] - ("leaderTemplate" in node)
    return count if isinstance(count, int) else 1


def _serving(
    found: _Template, body: Manifest, config_maps: ConfigMaps
) -> tuple[ContainerFacts, bool]:
    """Return the container that serves, and whether the manifest has all of it."""
    path, template, _, is_part = found
    spec = _valid_spec(template)
    kind, notes = str(body.get("kind") or "Pod"), _metadata(template).get("annotations") or {}
    notes = notes | describing(_metadata(body).get("annotations"))

    def read(**more: Any) -> ContainerFacts:
        containers = [c | {k: [*c.get(k, ()), *more[k]] for k in more} for c in spec["containers"]]
        whole = as_created(spec | {"containers": containers}, body)
        return PodFacts.of(whole, notes, config_maps).serving

    own = read()
    if not (own.server.args and (is_part or (not path and kind != "Pod"))):
        return own, own.server.args is not None or not is_part
    # Its controller may add arguments and variables. Others override the flags of a base.
    whole = read(args=[UNKNOWN_FLAGS], envFrom=[{"secretRef": {}}]).server.args
    if whole and not kind.endswith(("Runtime", "Config", "Template")):
        whole = replace(own.server.args, is_complete=whole.is_complete)
    return replace(own, server=replace(own.server, args=whole)), False


def _as_valid(container: Manifest) -> Manifest:
    """Return a container as the API has it. Charts and other resources have forms of their own."""
    env, image = container.get("env") or (), container.get("image") or ""
    if isinstance(env, dict):
        env = [
            {"name": name} | ({"valueFrom": {"?": v}} if isinstance(v, dict) else {"value": v})
            for name, v in env.items()
        ]
    parts = map(image.get, ("repository", "tag")) if isinstance(image, dict) else [image]
    texts = {key: list(map(_text, container.get(key) or ())) for key in ("command", "args")}
    texts["env"] = [each | {"value": _text(each.get("value"))} for each in env]
    given = {key: value for key, value in container.items() if value}
    return {"name": ""} | given | texts | {"image": ":".join(filter(None, map(_text, parts)))}


def _text(value: Any) -> str:
    """YAML reads a bare 4 or true as another type than the text that was meant."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _row(name: str, container: ContainerFacts, **more: Any) -> Row:
    server = container.server
    args = server.args or ServerArgs("vllm", is_complete=False)
    lora, source = args.is_on(Role.LORA), container.model
    facts = {
        "engine": server.args and server.args.engine,
        "model": container.hub_name or (source.name if source else None) or args.model,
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
    row = Row(name=name, container=container.name, image=container.image, **shown, **flags, **more)
    row.container = container
    return row
