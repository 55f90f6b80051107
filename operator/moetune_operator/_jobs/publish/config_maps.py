"""Chooses the runs that are served, and builds the ConfigMaps that hold their files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from moetune._base.errors import MoetuneError
from moetune._base.schema import digest
from moetune._formats import vllm_decode
from moetune_operator._injection.layouts import layouts_of
from moetune_operator._injection.mounts import variable_of
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.backends import Cluster, mounted_backends, mounted_plugin
from moetune_operator._jobs.publish.setups import WITHDRAWN, Setups
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    DECODE_SUFFIX,
    Manifest,
    is_decode_key,
    published_name,
    slug,
    variable_map_name,
)
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import LoraServer, Mount, MountedFile, MountedLora

KEPT_IMAGES = 3  # Pods of an earlier image go on starting during an upgrade or a rollback.
_MAX_BYTES = 2**20  # of a ConfigMap


@dataclass(frozen=True)
class Publication:
    data: dict[str, str]
    mounts: tuple[Mount, ...]
    runs: Sequence[Run]


NOTHING = Publication({}, (), ())


def publication(
    runs: Iterable[Run],
    images: Sequence[str],
    spec: Spec,
    cluster: Cluster,
    setups: Setups,
    retained: Publication = NOTHING,
) -> Publication:
    """Choose the first of `runs` for each image and device.

    A run with withdrawn files is chosen last, and gives none. If the files do not fit a ConfigMap,
    the last of `images` are dropped until they do.
    """
    chosen: dict[tuple[str, str], Run] = {}
    taken = {_gpu_of(mount, file) for mount in retained.mounts for file in mount.files}
    for run in sorted(runs, key=lambda run: _is_withdrawn(run, setups)):
        if (run.images[0], gpu_prefix(run)) not in taken:
            chosen.setdefault((run.images[0], run.device), run)
    for count in range(len(images), 0, -1):
        served = [run for image in images[:count] for key, run in chosen.items() if key[0] == image]
        whole = _with_retained(
            _publication(served, spec, cluster, setups), retained, images[:count]
        )
        size = sum(len(key) + len(text.encode()) for key, text in whole.data.items())
        if size <= _MAX_BYTES:
            return whole
    raise MoetuneError(
        f"they take {size // 1024} KiB, and a ConfigMap holds 1024. "
        "Split the job by parallelism or devices."
    )


def retained_files(
    data: Mapping[str, str],
    mounts: Sequence[Mount],
    current: Iterable[Run],
    readable: Iterable[Run],
) -> Publication:
    """Return the served files that only an unreadable run record can have given.

    `data` is the published ConfigMap's. The files of one image and GPU were timed together, so
    they stay together, until one of the `current` runs replaces them all.
    """
    replaced = {(run.images[0], gpu_prefix(run)) for run in current}
    rendered = {(run.images[0], text) for run in readable for text in run.files.values()}
    served = [(mount, file) for mount in mounts for file in mount.files]
    intact = [(m, f) for m, f in served if digest(data.get(f.key), length=8) == f.digest]
    gpus = {_gpu_of(m, f) for m, f in intact if (m.images[0], data[f.key]) not in rendered}
    gpus -= replaced | {_gpu_of(*each) for each in served if each not in intact}
    kept = [
        mount.model_copy(update={"files": files})
        for mount in mounts
        if (files := tuple(file for file in mount.files if _gpu_of(mount, file) in gpus))
    ]
    return Publication({f.key: data[f.key] for m in kept for f in m.files}, tuple(kept), ())


def _gpu_of(mount: Mount, file: MountedFile) -> tuple[str, str]:
    """Return the image and the `gpu_prefix` that a file belongs to."""
    return mount.images[0], "".join(file.key.partition(".")[:2])


def _with_retained(new: Publication, retained: Publication, images: Sequence[str]) -> Publication:
    data, mounts = dict(new.data), {mount.images[0]: mount for mount in new.mounts}
    for old in retained.mounts:
        if (image := old.images[0]) in images:
            data |= {file.key: retained.data[file.key] for file in old.files}
            files = (*old.files, *(mounts[image].files if image in mounts else ()))
            ordered = tuple(sorted(files, key=lambda file: file.name))
            mounts[image] = mounts.get(image, old).model_copy(update={"files": ordered})
    return Publication(data, tuple(mounts[each] for each in images if each in mounts), new.runs)


def gpu_prefix(run: Run) -> str:
    """Return the prefix of the ConfigMap keys of a run's files."""
    return f"{slug(run.result.environment.device_name, 40) or 'gpu'}."


def _publication(runs: Sequence[Run], spec: Spec, cluster: Cluster, setups: Setups) -> Publication:
    data: dict[str, str] = {}
    mounts = []
    for image in dict.fromkeys(run.images[0] for run in runs):
        own = [run for run in runs if run.images[0] == image]
        # If the job's engine was corrected, the other's files are of no use to this image.
        own = [run for run in own if run.result.options.engine is own[0].result.options.engine]
        usable = [run for run in own if not _is_withdrawn(run, setups)]
        reasons = [setups.why_no_files(r.result, p) for r in usable for p in r.result.shapes]
        with_lora = None in reasons or any(setups.wants_lora_files(run.result) for run in usable)
        files = [
            file.model_copy(update={"node_selectors": _selectors(file, run, own, cluster)})
            for run in usable
            for file in _add(run, data, setups, with_lora=with_lora)
        ]
        # If its device is gone, nothing could keep such a file from the other GPU type.
        files = [file for file in files if file.node_selectors != ()]
        mount = Mount(
            images=(image, *spec.engine.aliases) if image == spec.engine.image else own[-1].images,
            files=tuple(sorted(files, key=lambda file: file.name)),
            engine=own[0].result.options.engine,
            lora=_lora(usable, cluster),
            backends=mounted_backends(usable, setups, cluster),
            plugin=mounted_plugin(usable, setups),
            why_none=None if files else next(filter(None, reasons), None if usable else WITHDRAWN),
            layouts=layouts_of(part.shape for run in own for part in run.result.shapes),
        )
        mounts.append(mount)
    return Publication(data, tuple(mounts), runs)


def _add(
    run: Run, data: dict[str, str], setups: Setups, *, with_lora: bool
) -> Iterator[MountedFile]:
    """Put the run's files into `data`, and yield those that pods are to mount."""
    result = run.result
    groups, has_plugin = [], setups.why_no_plugin(result) is None
    for part in result.shapes:
        # Where the server pins a backend, the default is not known.
        is_default = result.options.moe_backend == "auto"
        is_unread = bool(is_default and part.backend and part.backend.reads_files is False)
        has_files = setups.why_no_files(result, part) is None
        groups.append((list(map(result.path_of, part.tables)), has_files, is_unread))
        groups.append(([name for name, _ in result.decode_file(part)], has_plugin, is_unread))
    # The LoRA files are mounted even if they gain nothing, since their absence would be a loss.
    others = run.files.keys() - {name for names, *_ in groups for name in names}
    for names, wanted, needs_triton in [*groups, (sorted(others), with_lora, False)]:
        keys = {name: _key(run, name) for name in names}
        if data.keys() & keys.values():  # Two node pools may have the same GPU.
            continue
        for name, key in keys.items():
            data[key] = run.files[name]
            if wanted:
                content, needs = digest(data[key], length=8), needs_triton or None
                yield MountedFile(name=name, key=key, digest=content, needs_triton=needs)


def _key(run: Run, name: str) -> str:
    """Return a file's key. It is the same in each run, so a restarted container gets the newest."""
    suffix = DECODE_SUFFIX if name.startswith(vllm_decode.PREFIX) else ".json"
    return f"{gpu_prefix(run)}{digest(run.images[0], name, length=10)}{suffix}"


def _is_withdrawn(run: Run, setups: Setups) -> bool:
    """Return whether a file of the engine's is withdrawn. The plugin's goes alone."""
    texts = ((_key(run, name), text) for name, text in run.files.items())
    entries = (f"{key}={digest(text, length=8)}" for key, text in texts if not is_decode_key(key))
    return bool(setups.withdrawn) and any(each in setups.withdrawn for each in entries)


def _selectors(
    file: MountedFile, run: Run, runs: Sequence[Run], cluster: Cluster
) -> tuple[dict[str, str], ...] | None:
    """Return the nodes to keep a file to, if another GPU type would read it too.

    vLLM gives an H200 and an H200 NVL one file name, but a config is only verified on its own GPU.
    """
    result, gpu = run.result, run.result.environment.device_name
    shapes = [each.shape for each in result.shapes if file.name in map(result.path_of, each.tables)]
    names = {each.device for each in runs if each.result.environment.device_name == gpu}
    own = [device for device in cluster.devices if device.name in names]
    others = {each.result.environment.device_name for each in runs}
    # Nodes show the GPU types that have no run.
    elsewhere = (node for node in cluster.nodes if not any(map(node.matches, own)))
    others |= {node.gpu_name for node in elsewhere}
    clashes = any(
        result.engine.file_name(shape, other) == result.engine.file_name(shape, gpu)
        for shape in shapes
        for other in others
        if slug(other, 100) != slug(gpu, 100)
    )
    return tuple(device.node_selector for device in own) if clashes else None


def _lora(runs: Sequence[Run], cluster: Cluster) -> MountedLora | None:
    """Return which pods with LoRA may mount the files, or None if none may.

    On a GPU type without LoRA files, the folder variable would slow the LoRA kernels down.
    """
    tuned = {run.device: servers for run in runs if (servers := _lora_servers(run))}
    first, *others = tuned.values() or [[]]
    if not (servers := [each for each in first if all(each in more for more in others)]):
        return None
    devices = [device for device in cluster.devices if device.name in tuned]
    gpu_nodes = (node for node in cluster.nodes if node.resource or node.gpu_type)
    everywhere = len(devices) == len(cluster.devices) and all(
        any(map(node.matches, devices)) for node in gpu_nodes
    )
    selectors = None if everywhere else tuple(device.node_selector for device in devices)
    return MountedLora(servers=tuple(servers), node_selectors=selectors)


def _lora_servers(run: Run) -> list[LoraServer]:
    return [
        LoraServer(
            **each.adapters._asdict(), gpus=part.shape.ranks, expert=part.shape.remote_experts > 0
        )
        for part in run.result.shapes
        for each in part.lora
    ]


def build_published(job: TuningJob, published: Publication) -> list[Manifest]:
    """Return the ConfigMap of the files, and the one that sets the folder variable by `envFrom`."""
    name = published_name(job.name)
    variables = {v["name"]: v["value"] for v in (variable_of(m.engine) for m in published.mounts)}
    contents = {name: published.data, variable_map_name(name): variables}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": job.child(name), "data": data}
        for name, data in contents.items()
    ]


def is_as_wanted(present: Manifest | None, wanted: Manifest) -> bool:
    if present is None or present.get("immutable") or present.get("binaryData"):
        return False
    return bool(present.get("data", {}) == wanted["data"])
