"""Reads and writes withdrawals: the ConfigMaps that say what a server did not come back with.

They have no owner, so they hold for every job of the namespace, also for one that is made later.
A job knows no server that has no pod, so a withdrawal names its server by image, GPU and layer.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Literal

from pydantic import AwareDatetime, ValidationError

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.schema import Record
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._kube.client import new_object
from moetune_operator._resource.images import same_image
from moetune_operator._resource.names import WITHDRAWALS, Manifest

_KEY = "withdrawal.json"


class Withdrawal(Record):
    format_version: Literal[1] = 1
    reason: str
    created: AwareDatetime
    parts: tuple[str, ...]  # as in a pod's files annotation
    images: tuple[str, ...]
    layers: tuple[str, ...]  # the names of their config files, which include the GPU's
    retune: str | None  # the value of spec.retune at the time

    def among(self, run: Run, parts: Collection[str]) -> set[str]:
        """Return those of a run's parts that it bars. A new `retune` asks to try again."""
        if run.retune not in (None, "", self.retune) and run.result.created > self.created:
            return set()
        has_image = any(same_image(own, each) for own in run.images for each in self.images)
        if not (has_image and any(part.file in self.layers for part in run.result.shapes)):
            return set()
        # Another job may spell the image otherwise, which changes a file's key.
        contents = {each.partition("=")[2] for each in self.parts}
        return {each for each in parts if each.partition("=")[2] in contents}

    def manifest(self, namespace: str, name: str) -> Manifest:
        metadata = {"name": name, "namespace": namespace, "labels": {OWNER_LABEL: WITHDRAWALS}}
        data = {_KEY: self.model_dump_json()}
        return new_object("ConfigMap", metadata, immutable=True, data=data)


def read_withdrawals(config_maps: Iterable[Manifest]) -> Iterator[tuple[str, Withdrawal]]:
    for body in config_maps:
        with suppress(ValidationError):  # Anybody can set the label.
            yield body["metadata"]["name"], Withdrawal.from_json(body.get("data", {}).get(_KEY, ""))
