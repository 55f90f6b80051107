"""Which runs are served, and the ConfigMaps that hold their files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moetune._engines.vllm.files import FOLDER_VARIABLE
from moetune._errors import MoetuneError
from moetune._schema import digest
from moetune_operator._inject import FOLDER
from moetune_operator._job import TuningJob
from moetune_operator._jobs.runs import Run
from moetune_operator._names import Manifest, published_name, slug, variable_map_name
from moetune_operator._spec import Spec
from moetune_operator._status import Mount, MountedFile

KEPT_IMAGES = 3  # Pods of an earlier image go on starting during an upgrade or a rollback.
_MAX_BYTES = 2**20  # of a ConfigMap


@dataclass(frozen=True)
class Publication:
    data: dict[str, str]
    mounts: tuple[Mount, ...]
    runs: Sequence[Run]


def publication(runs: Iterable[Run], images: Sequence[str], spec: Spec) -> Publication:
    """For each image and device the first of `runs`. Later images yield if there is no room."""
    chosen: dict[tuple[str, str], Run] = {}
    for run in runs:
        chosen.setdefault((run.images[0], run.device), run)
    for count in range(len(images), 0, -1):
        served = [run for image in images[:count] for key, run in chosen.items() if key[0] == image]
        whole = _publication(served, spec)
        size = sum(len(key) + len(text.encode()) for key, text in whole.data.items())
        if size <= _MAX_BYTES:
            return whole
    raise MoetuneError(
        f"they take {size // 1024} KiB, and a ConfigMap holds 1024. "
        "Split the job by parallelism or devices."
    )


def gpu_prefix(run: Run) -> str:
    """What the keys of a GPU's files start with."""
    return f"{slug(run.result.environment.device_name, 40) or 'gpu'}."


def _publication(runs: Sequence[Run], spec: Spec) -> Publication:
    data: dict[str, str] = {}
    mounts: dict[str, Mount] = {}
    for run in runs:
        image = run.images[0]
        names = (image, *spec.engine.aliases) if image == spec.engine.image else run.images
        files = list(mounts[image].files if image in mounts else ())
        for part in run.result.shapes:
            # The same from run to run, so that a restarted container finds the newest file.
            keys = {n: f"{gpu_prefix(run)}{digest(image, n, length=10)}.json" for n in part.tables}
            if keys[part.file] in data:  # Two node pools may have the same GPU.
                continue
            for name, key in keys.items():
                data[key] = run.files[name]
                if part.won:
                    files.append(
                        MountedFile(name=name, key=key, digest=digest(data[key], length=8))
                    )
        mounts[image] = Mount(images=names, files=tuple(sorted(files, key=lambda f: f.name)))
    return Publication(data, tuple(mounts.values()), runs)


def build_published(job: TuningJob, data: dict[str, str]) -> list[Manifest]:
    """The files, and the variable for containers that take theirs from ConfigMaps."""
    name = published_name(job.name)
    contents = {name: data, variable_map_name(name): {FOLDER_VARIABLE: FOLDER}}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": job.child(name), "data": data}
        for name, data in contents.items()
    ]


def is_as_wanted(present: Manifest | None, wanted: Manifest) -> bool:
    if present is None or present.get("immutable") or present.get("binaryData"):
        return False
    return bool(present.get("data", {}) == wanted["data"])
