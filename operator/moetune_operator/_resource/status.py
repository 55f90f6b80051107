"""What the operator writes in a MoeTuningJob's status."""

from typing import Annotated, Any, Literal

from pydantic import Field

from moetune._base.schema import Resource
from moetune._formats.engines import EngineName
from moetune._kernel.serving import Quantization
from moetune_operator._resource.spec import Device

Phase = Literal["Pending", "Blocked", "Running", "Succeeded", "Failed", "Suspended"]
ServerState = Literal["Differs", "Ignored", "Stale", "Unknown", "Mounted", "Confirmed"]
Truth = Literal["True", "False", "Unknown"]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
_BY_TYPE: Any = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}


class Condition(Resource):
    type: str
    status: Truth
    reason: str
    message: str
    observed_generation: int
    last_transition_time: Time


class Speedup(Resource):
    """Of the MoE layer alone, over what the engine would have used."""

    mean: float
    """The geometric mean over the tuned token counts."""
    best: float


class LoraSpeedup(Resource):
    """Of the LoRA kernels alone, on the geometric mean, over what they take without the files."""

    max_loras: int
    rank: int
    mean: float
    with_plugin: float


class EarlierRun(Resource):
    run: str
    image: str
    created: Time
    speedup: float


class DeviceStatus(Resource):
    name: str
    phase: Phase
    reason: str
    message: str
    progress: int = 0
    """Percent."""
    job: str | None = None
    """The Job whose log tells more."""
    job_namespace: str | None = None
    """Set where that Job is shared, and so runs in the operator's namespace."""
    device_name: str | None = None
    """The GPU's own name, which is part of each file's name."""
    versions: dict[str, str] | None = None
    run: str | None = None
    replay: bool | None = None
    """True if the timings came from a recording."""
    files: tuple[str, ...] | None = None
    address: str | None = None
    """Where the run is in the bucket."""
    speedup: Speedup | None = None
    shapes_from: Literal["engine", "plan"] | None = None
    """Who named the shapes, in a tuning that was given the server's arguments."""
    backend: str | None = None
    """The MoE backend that will serve."""
    recommended_flag: str | None = None
    """With tuning.compareBackends. It is never set for you."""
    comparison: str | None = None
    """Who leads at which token counts. The Job's log and the result have all timings."""
    lora: tuple[LoraSpeedup, ...] | None = None
    earlier_runs: tuple[EarlierRun, ...] | None = None
    """Those that spec.pin can go back to."""


class LeftOut(Resource):
    name: str
    reason: str


class Pods(Resource):
    """The pods that are on a node, and that the job serves by their label or by selecting them."""

    labelled: int
    without_current_files: int


class MountedFile(Resource):
    name: str
    key: str
    """Its key in the ConfigMap, which cannot hold the name's characters."""
    digest: str = ""
    """Of its content."""
    node_selectors: tuple[dict[str, str], ...] | None = None
    """A pod needs one of these, since another GPU type in the cluster reads the same name."""


class LoraServer(Resource):
    """A way of starting vLLM with LoRA."""

    max_loras: int
    rank: int
    gpus: int
    """Its tensor-parallel size times its data-parallel size."""
    expert: bool


class MountedLora(Resource):
    """The pods with LoRA that the files were timed for."""

    servers: tuple[LoraServer, ...]
    node_selectors: tuple[dict[str, str], ...] | None = None
    """A pod needs one of these, since the cluster has other GPU types too."""


class Layout(Resource):
    """A way of serving the model that was tuned."""

    gpus: int
    """That share each MoE layer."""
    expert: bool
    quantizations: tuple[Quantization, ...]
    """The values of --quantization that give its weights."""


class ServerStatus(Resource):
    """Those pods of one workload that are in the same state."""

    workload: str
    pods: int
    state: ServerState
    reason: str = ""


class TunedFor(Resource):
    """What was read from the server. Only flags and variables that bear on the MoE layer count."""

    args: tuple[str, ...]
    """One text for each way in which it is started."""
    variables: dict[str, str] | None = None


class Mount(Resource):
    """The files that the webhook gives to containers of these images."""

    images: tuple[str, ...]
    files: tuple[MountedFile, ...]
    engine: EngineName = EngineName.VLLM
    lora: MountedLora | None = None
    layouts: tuple[Layout, ...] = ()
    """A pod whose flags show another layout gets no files."""


class Status(Resource):
    observed_generation: int = 0
    conditions: Annotated[tuple[Condition, ...], Field(json_schema_extra=_BY_TYPE)] = ()
    model: str | None = None
    devices_done: str | None = None
    speedup: str | None = None
    """The range of the devices' mean speed-ups."""
    message: str | None = None
    image: str | None = None
    """The engine's image that this status is about."""
    moved_to: tuple[str, ...] | None = None
    """The digests that its tag has moved to, as seen in labelled pods."""
    config_map: str | None = None
    files_changed: Time | None = None
    pods: Pods | None = None
    servers: tuple[ServerStatus, ...] | None = None
    """The state of the job's pods, the unhealthy first. At most 32 entries."""
    tuned_for: TunedFor | None = None
    mounts: tuple[Mount, ...] = ()
    withheld_from: tuple[str, ...] | None = None
    """Digests of the servers that run another layer under a file's name, and so get no files."""
    devices: tuple[DeviceStatus, ...] = ()
    discovered: tuple[Device, ...] | None = None
    """The GPU types found, remembered so that a pool may scale to zero."""
    left_out: tuple[LeftOut, ...] | None = None
    """GPU types that were found and are not tuned."""

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)
