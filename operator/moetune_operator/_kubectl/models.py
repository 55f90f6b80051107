"""Reads servers' models on the user's own machine, for the assessment that a policy would make."""

import logging
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kubernetes.dynamic.exceptions import DynamicApiError, ForbiddenError

from moetune._base.errors import DenseModelError, MoetuneError, NothingToTuneError
from moetune._formats.engines import EngineName
from moetune._planning.fields import CONFIG, family_of
from moetune._planning.layers import read_model
from moetune._planning.sharding import shard
from moetune._planning.source import Description, describe, from_hub
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.tune.target import check_known
from moetune_operator._kube.client import Api, refusal
from moetune_operator._kube.nodes import Node
from moetune_operator._policies.assessment import Assessment, assess, why_skipped
from moetune_operator._resource.model import Model

_THREADS = 16
_Source = tuple[str, Model]  # with its namespace, if that matters


def assessments(api: Api, servers: Sequence[tuple[str, ServingPod]]) -> list[Assessment]:
    """Each server is one of its pods, with its namespace."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would log each retry.
    nodes = []
    with suppress(ForbiddenError):  # Then the backend cannot be told.
        nodes = list(map(Node.of, api.scan("Node")))
    sources = [_source(*each) for each in servers]
    wanted = list(dict.fromkeys(filter(None, sources)))
    with ThreadPoolExecutor(_THREADS) as pool:
        read = dict(zip(wanted, pool.map(lambda each: _read(api, *each), wanted), strict=True))
    pods = (pod for _, pod in servers)
    return [
        _assess(pod, source and read[source], nodes)
        for pod, source in zip(pods, sources, strict=True)
    ]


def _source(namespace: str, pod: ServingPod) -> _Source | None:
    model = pod.serving.model
    if model and model.name:
        # The pod's own endpoint is left out, since the user's token would be sent there.
        return "", Model(name=model.name, revision=model.revision)
    return (namespace, model) if model else None


def _read(api: Api, namespace: str, model: Model) -> Description | str:
    try:
        if model.name:
            return from_hub(model.name, model.revision)
        if (source := model.config_map_ref) is None:
            return "Its model is on a claim, which only a policy's pod can read."
        data = (api.get("ConfigMap", namespace, source.name) or {}).get("data", {})
        if source.key not in data:
            return f"There is no {source.key} in the ConfigMap {source.name}."
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG).write_text(data[source.key], "utf-8")
            return describe(folder)
    except DynamicApiError as error:
        return f"Its model cannot be read: {refusal(error)}"
    except MoetuneError as error:
        return str(error)


def _assess(pod: ServingPod, model: Description | str | None, nodes: Sequence[Node]) -> Assessment:
    server, args = pod.serving.server, pod.serving.server.args
    if args is None:
        return Assessment(None, "It does not show which engine it runs.")
    if why := why_skipped(server):
        return Assessment(False, why)
    try:
        layout = args.parallelism()
        check_known(pod.serving, has_layout=layout is not None)
        if not (layout and isinstance(model, Description)):
            return Assessment(None, str(model))
        layers, _ = read_model(model, args.overrides(), str(pod.serving.model), args.layer_flags)
        shapes = shard(layers, [layout], EngineName(args.engine), lora=server.has_lora)
    except (DenseModelError, NothingToTuneError) as error:
        return Assessment(False, str(error))
    except MoetuneError as error:
        return Assessment(None, str(error))
    return assess(server, shapes, [pod.facts.placement], nodes, family_of(model.config))
