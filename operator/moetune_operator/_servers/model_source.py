"""Finds where the config of a server's model can be read: on the hub, or on one of its volumes."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple, Self

from pydantic import ValidationError

from moetune._planning.command_line import KSERVE_FOLDER
from moetune_operator._resource.model import Model
from moetune_operator._resource.names import Manifest

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_MAX_MOUNTS, _MAX_TEXT = 16, 512
# Only a scheme, host and port. Any other part of an address can hold a token.
_ENDPOINT = re.compile(r"(https?://([-\w.]{1,253}|\[[0-9a-f:]{2,45}\])(:[0-9]{1,5})?)/*", re.I)
_KSERVE_SOURCE = "internal.serving.kserve.io/storage-initializer-sourceuri"
HUB_ADDRESS = re.compile(r"hf://([-\w.]{1,96}/[-\w.]{1,96})(?::([-\w./]{1,128}))?/?")


class _Mount(NamedTuple):
    path: str
    sub_path: str
    claim: str = ""
    config_map: str = ""


@dataclass(frozen=True)
class ModelSources:
    """The places that a container can read a model from. A token is kept by reference alone."""

    mounts: tuple[_Mount, ...] = ()
    token: tuple[str, str] | None = None  # a Secret's name and key
    endpoint: str | None = None
    stored: tuple[str, str | None] | None = None  # from `stored_model`

    @classmethod
    def of(
        cls,
        container: Manifest,
        volumes: Mapping[str, Manifest],
        stored: tuple[str, str | None] | None,
    ) -> Self:
        env = {each["name"]: each for each in container.get("env") or ()}
        references = [env.get(name, {}).get("valueFrom", {}) for name in _TOKEN_VARIABLES]
        tokens = [(r["name"], r["key"]) for each in references if (r := each.get("secretKeyRef"))]
        # The operator reads no Secret, so it cannot see which of these has the token.
        secrets = (each for each in container.get("envFrom") or () if not each.get("prefix"))
        tokens += [
            (s["secretRef"].get("name", ""), "HF_TOKEN") for s in secrets if "secretRef" in s
        ]
        endpoint = _ENDPOINT.fullmatch(env.get("HF_ENDPOINT", {}).get("value") or "")
        if "HF_ENDPOINT" in env and not endpoint:  # The token is not meant for any other hub.
            tokens = []
        mounts = (_mount(each, volumes) for each in container.get("volumeMounts") or ())
        return cls(
            tuple(islice(filter(None, mounts), _MAX_MOUNTS)),
            (tokens[0][0][:_MAX_TEXT], tokens[0][1][:_MAX_TEXT]) if tokens else None,
            endpoint and endpoint[1],
            stored,
        )

    def find(self, model: str, revision: str | None = None) -> Model | None:
        """Return the source of a hub name or an absolute path, or None if it has none."""
        if self.stored and model.rstrip("/") == KSERVE_FOLDER:
            model, revision = self.stored
        try:
            return Model.model_validate(self._on_volume(model) or self._on_hub(model, revision))
        except ValidationError:
            return None

    def _on_volume(self, model: str) -> Manifest | None:
        path = PurePosixPath(posixpath.normpath(model))
        holding = (mount for mount in self.mounts if path.is_relative_to(mount.path))
        if (mount := max(holding, key=lambda each: len(each.path), default=None)) is None:
            return None
        inside = str(PurePosixPath(mount.sub_path, path.relative_to(mount.path))).removeprefix(".")
        if mount.claim:
            return {"claim": {"name": mount.claim, "path": inside}}
        return None if inside else {"configMapRef": {"name": mount.config_map}}

    def _on_hub(self, model: str, revision: str | None) -> Manifest:
        token = self.token and {"name": self.token[0], "key": self.token[1], "optional": True}
        hub = self.endpoint and {"endpoint": self.endpoint}
        return {"name": model, "revision": revision, "tokenSecretRef": token, "hub": hub}


def stored_model(spec: Manifest, annotations: Mapping[str, str]) -> tuple[str, str | None] | None:
    """Return the hub name and revision of the model that KServe downloads for a pod."""
    pairs = (pairwise(each.get("args") or ()) for each in spec.get("initContainers") or ())
    sources = (source for each in pairs for source, target in each if target == KSERVE_FOLDER)
    found = HUB_ADDRESS.fullmatch(annotations.get(_KSERVE_SOURCE) or next(sources, ""))
    return (found[1], found[2]) if found else None


def _mount(mount: Manifest, volumes: Mapping[str, Manifest]) -> _Mount | None:
    volume = volumes.get(mount["name"], {})
    claim = volume.get("persistentVolumeClaim", {}).get("claimName", "")
    config_map = volume.get("configMap", {}).get("name", "")
    if not (claim or config_map) or mount.get("subPathExpr"):
        return None
    texts = mount["mountPath"], mount.get("subPath", ""), claim, config_map
    return _Mount(*(text[:_MAX_TEXT] for text in texts))
