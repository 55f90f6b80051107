"""Which runs are served, and the ConfigMap that holds their files."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from moetune._schema import digest
from moetune_operator._job import TuningJob
from moetune_operator._names import Manifest, published_name, slug
from moetune_operator._runs import Run
from moetune_operator._spec import Spec
from moetune_operator._status import Mount, MountedFile

KEPT_IMAGES = 3  # Pods of an earlier image go on starting during an upgrade or a rollback.


@dataclass(frozen=True)
class Publication:
    data: dict[str, str]
    mounts: tuple[Mount, ...]


def served_runs(runs: Iterable[Run], spec: Spec, requests: Collection[str]) -> list[Run]:
    """For each image and device, the run that was asked for, else the last good one."""
    wanted = None if spec.devices is None else {device.name for device in spec.devices}
    newest_first = sorted(runs, key=lambda r: (r.request not in requests, -r.generation, r.device))
    images = list(dict.fromkeys([spec.engine.image, *(run.images[0] for run in newest_first)]))
    chosen: dict[tuple[str, str], Run] = {}
    for run in newest_first:
        if run.images[0] in images[:KEPT_IMAGES] and (wanted is None or run.device in wanted):
            chosen.setdefault((run.images[0], run.device), run)
    return list(chosen.values())


def publication(runs: Iterable[Run], spec: Spec) -> Publication:
    data: dict[str, str] = {}
    mounts: dict[str, Mount] = {}
    for run in runs:
        image, texts = run.images[0], run.result.files()
        names = (image, *spec.engine.aliases) if image == spec.engine.image else run.images
        files = list(mounts[image].files if image in mounts else ())
        device = slug(run.result.environment.device_name, 40)
        for part in run.result.shapes:
            # The same from run to run, so that a restarted container finds the newest file.
            keys = {
                n: f"{device}.{digest(image, n, length=10)}.json".lstrip(".") for n in part.tables
            }
            if keys[part.file] not in data:  # Two node pools may have the same GPU.
                data |= {key: texts[name] for name, key in keys.items()}
                files += [MountedFile(name=name, key=key) for name, key in keys.items() if part.won]
        mounts[image] = Mount(images=names, files=tuple(sorted(files, key=lambda f: f.name)))
    return Publication(data, tuple(mounts.values()))


def build_published(job: TuningJob, data: dict[str, str]) -> Manifest:
    metadata = job.child(published_name(job.name))
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
