"""Chooses the runs that are served, and builds the ConfigMaps that hold their files.

A container reads its volume anew when it restarts, but keeps its flag. So pods mount an immutable
ConfigMap that is named by its content, and that has no owner to take it away from under them.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.errors import MoetuneError
from moetune._base.schema import digest
from moetune._records.verdict import Verdict
from moetune_operator._injection.layouts import layouts_of
from moetune_operator._injection.mounts import variable_of
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.backends import (
    Cluster,
    mounted_backends,
    mounted_plugin,
    plugin_setups,
)
from moetune_operator._jobs.publish.setups import Setups, key_of
from moetune_operator._kube.client import new_object
from moetune_operator._resource.images import named_digest
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    FILES_LABEL,
    FILES_SUFFIX,
    Manifest,
    published_name,
    slug,
    variable_map_name,
)
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import LoraServer, Mount, MountedFile, MountedLora

KEPT_IMAGES = 3  # Pods of an earlier image go on starting during an upgrade or a rollback.
_MAX_BYTES = 2**20  # of a ConfigMap
_UNUSED = "unused."  # starts the key of a file that is only there for `moetune export`


@dataclass(frozen=True)
class Publication:
    data: dict[str, str]
    mounts: tuple[Mount, ...]
    runs: Sequence[Run]


def publication(
    job: str,
    runs: Iterable[Run],
    images: Sequence[str],
    spec: Spec,
    cluster: Cluster,
    setups: Setups,
) -> Publication:
    """Choose the first of `runs` for each image and device.

    An unusable run is chosen last, and gives none. If the files do not fit a ConfigMap,
    the last of `images` are dropped until they do.
    """
    chosen: dict[tuple[str, str], Run] = {}
    for run in sorted(runs, key=lambda run: bool(setups.why_unusable(run))):
        chosen.setdefault((run.images[0], run.device), run)
    for count in range(len(images), 0, -1):
        served = [run for image in images[:count] for key, run in chosen.items() if key[0] == image]
        whole = _publication(job, served, spec, cluster, setups)
        size = sum(len(key) + len(text.encode()) for key, text in whole.data.items())
        if size <= _MAX_BYTES:
            return whole
    raise MoetuneError(
        f"they take {size // 1024} KiB, and a ConfigMap holds 1024. "
        "Split the job by parallelism or devices."
    )


def _publication(
    job: str, runs: Sequence[Run], spec: Spec, cluster: Cluster, setups: Setups
) -> Publication:
    data: dict[str, str] = {}
    mounts = []
    for image in dict.fromkeys(run.images[0] for run in runs):
        own = [run for run in runs if run.images[0] == image]
        # If the job's engine was corrected, the other's files are of no use to this image.
        own = [run for run in own if run.result.options.engine is own[0].result.options.engine]
        usable = [run for run in own if not setups.why_unusable(run)]
        verdicts = list(map(setups.of, usable))
        reasons = [why for each in verdicts for why in each.why_no_files]
        with_lora = None in reasons or any(not each.files_alone.obstacle for each in verdicts)
        files = [
            file.model_copy(update={"node_selectors": _selectors(file, run, own, cluster)})
            for run in usable
            for file in _add(run, data, setups.of(run), with_lora=with_lora)
        ]
        # If its device is gone, nothing could keep such a file from the other GPU type.
        files = [file for file in files if file.node_selectors != ()]
        content = digest({file.key: data[file.key] for file in files}, length=12)
        digests = {run.image_digest for run in usable} - {None}
        mount = Mount(
            config_map=f"{job}-{content}{FILES_SUFFIX}" if files else None,
            digests=tuple(sorted(filter(None, {*digests, named_digest(image)})))
            if digests
            else None,
            images=(image, *spec.engine.aliases) if image == spec.engine.image else own[-1].images,
            files=tuple(sorted(files, key=lambda file: file.name)),
            engine=own[0].result.options.engine,
            lora=_lora(usable, cluster),
            backends=mounted_backends(usable, setups, cluster),
            plugin=mounted_plugin(usable, setups),
            why_none=None
            if files
            else next(filter(None, reasons), None if usable else setups.why_unusable(own[0])),
            layouts=layouts_of(part.shape for run in own for part in run.result.shapes),
        )
        mounts.append(mount)
    return Publication(data, tuple(mounts), runs)


def _add(
    run: Run, data: dict[str, str], verdict: Verdict, *, with_lora: bool
) -> Iterator[MountedFile]:
    """Put the run's files into `data`, and yield those that pods are to mount."""
    result, groups = run.result, []
    for part, why_not in zip(result.shapes, verdict.why_no_files, strict=True):
        # Where the server pins a backend, the default is not known.
        is_default = result.options.moe_backend == "auto"
        is_unread = bool(is_default and part.backend and part.backend.reads_files is False)
        groups.append((list(map(result.path_of, part.config_files)), not why_not, is_unread))
    flags = {name: s.backend for s in plugin_setups(verdict) for name in result.plugin_files(s)}
    groups += [([name], name in flags, bool(flags.get(name))) for name in result.plugin_files()]
    # The LoRA files are mounted even if they gain nothing, since their absence would be a loss.
    others = run.files.keys() - {name for names, *_ in groups for name in names}
    for names, wanted, needs_triton in [*groups, (sorted(others), with_lora, False)]:
        keys = {name: key_of(run, name) for name in names}
        if any(key in data or _UNUSED + key in data for key in keys.values()):
            continue  # Two node pools may have the same GPU.
        for name, key in keys.items():
            data[key if wanted else _UNUSED + key] = run.files[name]
            if wanted:
                content, needs = digest(data[key], length=8), needs_triton or None
                yield MountedFile(name=name, key=key, digest=content, needs_triton=needs)


def _selectors(
    file: MountedFile, run: Run, runs: Sequence[Run], cluster: Cluster
) -> tuple[dict[str, str], ...] | None:
    """Return the nodes to keep a file to, if another GPU type would read it too.

    vLLM gives an H200 and an H200 NVL one file name, but a config is only verified on its own GPU.
    """
    result, gpu = run.result, run.result.environment.device_name
    shapes = [
        each.shape for each in result.shapes if file.name in map(result.path_of, each.config_files)
    ]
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
    """Return the job's current files and variables, and what the pods of each image mount."""
    name, labels = published_name(job.name), {OWNER_LABEL: job.name, FILES_LABEL: "true"}
    contents = {name: published.data, variable_map_name(name): _variables(published.mounts)}
    bodies = [new_object("ConfigMap", job.child(n), data=data) for n, data in contents.items()]
    for mount in (each for each in published.mounts if each.config_map):
        metadata = {"name": mount.config_map, "namespace": job.namespace, "labels": labels}
        # `envFrom` takes only the variables, and not the files.
        body = new_object("ConfigMap", metadata, immutable=True, data=_variables([mount]))
        files = {f.key: b64encode(published.data[f.key].encode()).decode() for f in mount.files}
        bodies.append(body | {"binaryData": files})
    return bodies


def _variables(mounts: Iterable[Mount]) -> dict[str, str]:
    return {v["name"]: v["value"] for v in (variable_of(mount.engine) for mount in mounts)}
