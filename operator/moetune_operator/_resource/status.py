"""What the operator writes in a MoeTuningJob's status."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from moetune._base.schema import Resource
from moetune._formats.engines import EngineName
from moetune._kernel.serving import Quantization
from moetune._records.traffic import TrafficKind
from moetune._records.verification import Clock, Verdict
from moetune_operator._resource.spec import Device

Phase = Literal["Pending", "Blocked", "Running", "Succeeded", "Failed", "Suspended"]
ServerState = Literal["Differs", "Ignored", "Stale", "Unknown", "Stock", "Mounted", "Confirmed"]
Truth = Literal["True", "False", "Unknown"]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
BY_TYPE: Any = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Condition(Resource):
    type: str
    status: Truth
    reason: str
    message: str
    observed_generation: int
    last_transition_time: Time


class Speedup(Resource):
    """Of the MoE layer alone: tuned over untuned Triton."""

    mean: float
    """The geometric mean over the tuned token counts."""
    best: float


class StepTime(Resource):
    """One step of the whole engine, as the server has it and with the fastest set-up."""

    phase: Literal["decode", "prefill"]
    size: int
    context: int | None = None
    """The tokens that each decoding sequence already had."""
    clock: Clock | None = None
    """Of both times and the verdict. The GPU's leaves out its waits for the host."""
    before_ms: float
    after_ms: float
    verdict: Verdict
    host_ms: float | None = None
    """Set if the host bounds the step: its time on the wall clock, with the set-up."""


class Gain(Resource):
    """Of the fastest set-up over the server as it is, weighted by its traffic."""

    layer: str
    step: str | None = None
    """Of the whole engine, if that was timed."""
    with_plugin: str | None = None
    """The layer's gain with the plugin, whether or not pods get it."""
    without_plugin: str | None = None
    over: str
    """The server's own MoE backend."""
    needs: tuple[str, ...] | None = None
    """The flags without which the server does not get this gain."""
    not_applied: str | None = None
    """Why the webhook does not give that set-up to pods."""
    note: str | None = None
    """Where that backend is slower, and what the whole engine's timing left out."""
    steps: tuple[StepTime, ...] | None = None


class Bucket(Resource):
    tokens: int
    share: float
    """Of the steps that had at most this many tokens, and more than the bucket before."""


class TrafficStatus(Resource):
    kind: TrafficKind
    steps: tuple[Bucket, ...] | None = None
    note: str | None = None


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
    gain: Gain | None = None
    decode_kernel: str | None = None
    """With apply.decodeKernel: the same as kernels."""
    kernels: str | None = None
    """The token counts at which the plugin's kernels serve, or why they do not."""
    setup: str | None = None
    """The name of the set-up that pods get, if any."""
    speedup: Speedup | None = None
    shapes_from: Literal["engine", "plan"] | None = None
    """Who named the shapes, in a tuning that was given the server's arguments."""
    backend: str | None = None
    """The MoE backend that the server uses by itself."""
    recommended_flag: str | None = None
    """The fastest of all backends, if they were compared."""
    comparison: str | None = None
    """Who leads at which token counts. The Job's log and the result have all timings."""
    lora: tuple[LoraSpeedup, ...] | None = None
    earlier_runs: tuple[EarlierRun, ...] | None = None
    """Those that spec.pin can go back to."""


class NextImage(Resource):
    image: str
    devices: tuple[DeviceStatus, ...]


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
    needs_triton: bool | None = None
    """True if it is for the Triton backend, which is not the default on its GPU type."""


class MountedBackend(Resource):
    """A backend whose flag the webhook adds."""

    name: str
    servers: tuple[str, ...]
    """Digests of the models and flags that the whole engine was timed with."""
    node_selectors: tuple[dict[str, str], ...] | None = None
    """A pod needs one of these or of placements, since the cluster has other GPU types too."""
    placements: tuple[str, ...] = ()
    """Digests of the selectors, affinities and tolerations that keep a pod to those GPU types."""
    needs_plugin: bool | None = None
    """True if it was proven only together with the plugin."""


class MountedPlugin(Resource):
    """The plugin that comes with its tables."""

    image: str
    pull_policy: str
    pull_secrets: tuple[str, ...] = ()
    """A pod needs one of these, if there are any."""
    site_packages: str = ""
    """Where the engine is installed, and so where the plugin is mounted."""
    servers: tuple[str, ...] = ()
    """Digests of the models and flags that the whole engine was timed with."""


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
    gpus: int | None = None
    """Of all these pods."""
    setup: str | None = None
    """The set-up that they were given."""
    step: float | None = None
    """That set-up's gain in a whole step, if it was verified."""


class TunedFor(Resource):
    """What was read from the server. Only flags and variables that bear on the tuning count."""

    args: tuple[str, ...]
    """One text for each way in which it is started."""
    variables: dict[str, str] | None = None


class Mount(Resource):
    """The files that the webhook gives to containers of these images."""

    images: tuple[str, ...]
    digests: tuple[str, ...] | None = None
    """What was tuned under those names. A container that names another digest gets nothing."""
    files: tuple[MountedFile, ...]
    config_map: str | None = None
    """The immutable ConfigMap that has those files."""
    engine: EngineName = EngineName.VLLM
    lora: MountedLora | None = None
    layouts: tuple[Layout, ...] = ()
    """A pod whose flags show another layout gets no files."""
    backends: tuple[MountedBackend, ...] | None = None
    plugin: MountedPlugin | None = None
    why_none: str | None = None
    """Why there are no files."""


class Tag(Resource):
    """Where a moving tag was last seen to point."""

    image: str
    digest: str
    since: Time


class Restart(Resource):
    """A workload that is being restarted. It is written before anything is done to it."""

    workload: str
    method: Literal["Template", "Evict"]
    started: Time
    progressed: Time
    """When it began, or last got one more ready pod. The deadline counts from here."""
    files: str
    """What its new pods are to get, as their annotation has it."""
    changes: tuple[str, ...] = ()
    """Those entries of files that its old pods lack."""
    pods: int
    ready: int = 0
    """How many new pods have been ready."""
    generation: int | None = None
    template: str | None = None
    """A digest of its pod templates, without our annotations."""
    previous: dict[str, str] | None = None
    """Our annotations on those templates before the restart."""
    mark: str | None = None
    """What it writes on the templates. The default is a digest of files."""
    pace: dict[str, int] | None = None
    """The fields of the workload's spec that it raises, so that each new pod soaks."""
    own_pace: dict[str, int] | None = None
    """Their values before the restart."""
    old: tuple[str, ...] = ()
    """The start of the UID of each old pod that is from the second in which it began."""
    is_recovering: bool = False


class Waiting(Resource):
    workload: str
    reason: str


class RolloutStatus(Resource):
    restarting: tuple[Restart, ...] = ()
    waiting: tuple[Waiting, ...] = ()
    """Workloads that would gain from a restart, and why it has not begun. At most 32."""
    restarted: dict[str, str] = Field(default_factory=dict)
    """By workload, a digest of the files that it was last restarted for. That is not repeated."""
    is_off: bool | None = None
    """Whether apply.files is false. A change of that clears restarted."""
    stopped: str | None = None
    """Why a set-up was withdrawn, and nothing more is restarted for a gain."""
    withdrawn: tuple[str, ...] = ()
    """Files and flags that are withdrawn, until a ConfigMap records that."""
    settings: str | None = None
    """No longer written."""


class Status(Resource):
    observed_generation: int = 0
    conditions: Annotated[tuple[Condition, ...], Field(json_schema_extra=BY_TYPE)] = ()
    model: str | None = None
    devices_done: str | None = None
    gain: str | None = None
    """The range of the devices' gains of the MoE layer."""
    needs: str | None = None
    """The flags that those gains need."""
    traffic: TrafficStatus | None = None
    """What gains are weighted by, unless that is mixed traffic."""
    speedup: str | None = None
    """The range of the devices' mean speed-ups."""
    message: str | None = None
    image: str | None = None
    """The engine's image that this status is about."""
    moved_to: tuple[str, ...] | None = None
    """The digests that its tag has moved to, as seen in labelled pods."""
    tags: tuple[Tag, ...] | None = None
    plugin_refused: str | None = None
    """Why a pod with the plugin is not admitted."""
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
    next_images: tuple[NextImage, ...] | None = None
    other_images: tuple[NextImage, ...] | None = None
    """Those that some pods of a policy's server run."""
    rollout: RolloutStatus | None = None
    discovered: tuple[Device, ...] | None = None
    """The GPU types found, remembered so that a pool may scale to zero."""
    left_out: tuple[LeftOut, ...] | None = None
    """GPU types that were found and are not tuned."""

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)
