"""Finds results in a folder, a store or a ConfigMap."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moetune._base.cluster_names import (
    OWNER_LABEL,
    PUBLISHED_SUFFIX,
    RUN_KEY,
    RUN_SUFFIX,
    check_names,
)
from moetune._base.errors import MoetuneError, summary
from moetune._base.files import read_json_or_yaml
from moetune._base.schema import Model, explain
from moetune._planning.source import model_path
from moetune._records.result import RESULT_FILE, Result, newest_first
from moetune._store.runs import open_store

logger = logging.getLogger("moetune")
MODEL_FOLDER = "moe_kernel_tuned_configs"
_CONFIG_MAP = re.compile(r"(?:cm|configmaps?)/(.*)", re.IGNORECASE)


class _Record(Model):
    result: Result


def find_results(source: str, namespace: str | None = None) -> list[Result]:
    """Return the results in a source, the newest first."""
    path = Path(source)
    if "://" in source:
        found = open_store(source).everything()
    elif path.is_dir():
        found = _in_folder(path)
    elif (match := _CONFIG_MAP.fullmatch(source)) and not path.exists():
        found = _in_config_maps(_from_cluster(match[1], namespace), source)
    else:
        found = _in_file(path)
    if not found:
        raise MoetuneError(f"There is no result of moetune in {source}.")
    return newest_first({each.run: each for each in found}.values())


def kept_with_model(model: str) -> list[Result]:
    """Return the results in a model's folder. A damaged one is skipped, which costs only time."""
    path, found = model_path(model), []
    with suppress(OSError):
        folder = (path.parent if path.is_file() else path) / MODEL_FOLDER
        for file in sorted(folder.glob("result*.json")):
            with suppress(MoetuneError):
                found.append(Result.read(file))
    return newest_first(found)[::-1]


def _in_folder(folder: Path) -> list[Result]:
    if (folder / RESULT_FILE).exists():
        return [Result.read(folder / RESULT_FILE)]
    kept = [Result.read(file) for file in folder.glob("result-*.json")]
    return kept or kept_with_model(str(folder)) or open_store(str(folder), write=False).everything()


def _in_file(path: Path) -> list[Result]:
    content = read_json_or_yaml(path)
    if not isinstance(content, dict) or "kind" not in content:
        return [Result.read(path)]
    items = content.get("items", [content])
    return _in_config_maps(items if isinstance(items, list) else [], str(path))


def _in_config_maps(bodies: Iterable[Any], source: str) -> list[Result]:
    """Return the recorded runs. If a job's published files are there too, only the served ones."""
    results, published = [], set[str]()
    for name, data in _contents(bodies):
        if name.endswith(PUBLISHED_SUFFIX):
            published.update(_without_spaces(str(text)) for text in data.values())
        elif name.endswith(RUN_SUFFIX):
            try:
                record = _Record.from_json(str(data.get(RUN_KEY)))
                results.append(record.result)
            except ValidationError as error:
                logger.warning("Skipped the ConfigMap %r: %r", name, explain(error))
    if published and not results:
        raise MoetuneError(
            f"{source} has the files, but not what they were tuned on. Save the job's other "
            f"ConfigMaps with it: kubectl get configmaps -l {OWNER_LABEL}=JOB -o json."
        )
    return [
        each
        for each in results
        if not published or published.issuperset(map(_without_spaces, each.files().values()))
    ]


def _without_spaces(text: str) -> str:
    """Drop a file's layout, since another version of moetune may have published it."""
    return "".join(text.split())


def _contents(bodies: Iterable[Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for body in bodies:
        with suppress(KeyError, TypeError, ValueError):
            yield str(body["metadata"]["name"]), dict(body["data"])


def _from_cluster(name: str, namespace: str | None) -> list[Any]:
    check_names(name, namespace)
    if find_spec("kubernetes") is None:
        raise MoetuneError("Reading a cluster needs moetune with the extra 'operator'.")
    from moetune._base import kubernetes

    try:
        client, namespace = kubernetes.connect(), namespace or kubernetes.current_namespace()
        path, seconds = f"/api/v1/namespaces/{namespace}/configmaps", kubernetes.TIMEOUT_SECONDS
        body = client.request("get", f"{path}/{name}", _request_timeout=seconds).to_dict()
        owner = body["metadata"].get("labels", {}).get(OWNER_LABEL)
        if not (owner and name.endswith(PUBLISHED_SUFFIX)):
            return [body]
        selector = f"{OWNER_LABEL}={owner}"
        listing = client.request("get", path, label_selector=selector, _request_timeout=seconds)
        return list(listing.to_dict()["items"])
    except Exception as error:  # The client raises its own errors and urllib3's.
        if getattr(error, "status", None) == 404:
            raise MoetuneError(f"There is no ConfigMap {name} in {namespace}.") from None
        raise MoetuneError(f"Cannot read the ConfigMap {name}: {summary(error)}") from None
