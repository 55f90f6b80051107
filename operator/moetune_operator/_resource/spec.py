"""What users write in a MoeTuningJob. The CRD is generated from these, descriptions included."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from moetune._base.schema import Resource
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName, engines_with, titles_with
from moetune._kernel.config import Settings
from moetune._kernel.layer import Parallelism
from moetune._kernel.serving import Overrides
from moetune._kernel.setup import Routing as RoutingMode
from moetune._records.candidate import candidate_of
from moetune._records.options import (
    DURATION,
    BackendName,
    Effort,
    ExpertCounts,
    LoraSize,
    LoraSizes,
    Options,
    Tokens,
    seconds_of,
)
from moetune._records.options import Lora as LoraOptions
from moetune._records.search_space import SearchSpace
from moetune._records.traffic import TrafficKind
from moetune_operator._resource.fields import (
    LABEL,
    Argument,
    DeviceName,
    Duration,
    Image,
    ObjectName,
    rules,
)
from moetune_operator._resource.images import may_move
from moetune_operator._resource.model import Model
from moetune_operator._resource.names import GpuResource, WorkloadKind
from moetune_operator._resource.pod import Pod

MAX_NEXT_IMAGES = 2
MAX_DEADLINE_SECONDS = 7200  # A restart holds one of the cluster's few places meanwhile.


class Engine(Resource):
    name: EngineName = EngineName.VLLM
    image: Image = Field(default_factory=str)
    """The image that serves. Its kernel is timed, and only its containers get the files."""
    aliases: Annotated[tuple[Image, ...], Field(max_length=16)] = ()
    """Other names of the same image, as in a mirror."""
    next_images: Annotated[tuple[Image, ...], Field(max_length=MAX_NEXT_IMAGES)] = ()
    """Images to tune ahead of an upgrade, so that their first pods get files."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """The default is the workload's, or else that of Kubernetes."""
    args: Annotated[tuple[Argument, ...], Field(max_length=128)] = ()
    """The server's arguments, in place of those of a workload or its pods."""


class WorkloadRef(Resource):
    """A workload in this namespace. What the job does not set is taken from it, as it changes."""

    kind: WorkloadKind = "Deployment"
    name: ObjectName
    container: Annotated[str, Field(pattern=rf"^{LABEL}$", max_length=63)] | None = None
    """Needed only where it is not plain which one serves."""


class LabelRequirement(Resource):
    key: Annotated[str, Field(max_length=317)]
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: Annotated[tuple[Annotated[str, Field(max_length=63)], ...], Field(max_length=64)] = ()


class PodSelector(Resource):
    """The pods with GPUs in this namespace that get the files without the job's label."""

    match_labels: Annotated[
        dict[str, Annotated[str, Field(max_length=63)]], Field(max_length=16)
    ] = Field(default_factory=dict)
    match_expressions: Annotated[tuple[LabelRequirement, ...], Field(max_length=16)] = ()


class Apply(Resource):
    """What the job's pods are given as they start."""

    files: bool = True
    """False is the off switch: pods get nothing, and OnChange takes running ones back to stock."""
    backend: bool = False
    """Time all of vLLM's MoE backends, prove the fastest on the whole engine, and add its flag."""
    kernels: bool = False
    """Prove the plugin's kernels on the whole engine, and bring the plugin into the pods."""
    decode_kernel: bool = False
    """Like kernels, but for the decode kernel alone."""
    min_gain: Annotated[str, Field(pattern=r"^[0-9]{1,3}(\.[0-9]{1,2})?%$")] = "1%"
    """Nothing is given for a smaller gain of the MoE layer."""

    @property
    def plugin(self) -> bool:
        return self.kernels or self.decode_kernel

    @property
    def min_speedup(self) -> float:
        return round(1 + float(self.min_gain.removesuffix("%")) / 100, 4)


class Rollout(Resource):
    policy: Literal["Never", "OnChange"] = "Never"
    """OnChange restarts a workload of the job's pods once, when new pods would get a gain."""
    method: Literal["Template", "Evict"] = "Template"
    """Template changes the pod template. Evict replaces one pod at a time, with no new revision."""
    max_concurrent: Annotated[int, Field(ge=1, le=16)] = 1
    """How many workloads restart at once. A policy's jobs share this number."""
    deadline: Duration = "30m"
    """If a new pod runs this long and is not ready, the change is withdrawn. At most 2h counts."""
    soak: Annotated[str, Field(pattern=DURATION, min_length=2)] = "5m"
    """A new pod must stay ready this long before the next is replaced. At most 2h counts."""
    allow_downtime: bool = False
    """Also restart a server that then has no ready replica."""

    @property
    def deadline_seconds(self) -> int:
        return min(seconds_of(self.deadline), MAX_DEADLINE_SECONDS)

    @property
    def soak_seconds(self) -> int:
        return min(seconds_of(self.soak), MAX_DEADLINE_SECONDS) if self.soak.strip("0hms") else 0


class Serving(Overrides):
    """How the server is started."""

    moe_backend: BackendName = "auto"
    """Its --moe-backend, or SGLang's --moe-runner-backend: that decides if it reads the files."""


class Device(Resource):
    name: DeviceName
    node_selector: Annotated[dict[str, str], Field(min_length=1, max_length=16)]
    """Labels of the nodes that have this GPU type."""
    gpus: Annotated[int, Field(ge=1, le=16)] = 1
    """GPUs to spread the timing over, up to the cluster's cap."""
    resource: GpuResource | None = None
    """The default is what the nodes offer."""
    allow_sliced: bool = False
    """Also tune on MIG or time-sliced GPUs, whose timings are not the whole card's."""


class Routing(Resource):
    mode: RoutingMode = RoutingMode.BOTH
    """What configs are judged under. With one alone, they may be slower under the other."""
    expert_counts: ExpertCounts | None = None
    """How many tokens each expert got in service. Takes the place of the built-in skew."""


def _candidate(text: str) -> dict[int, Settings]:
    try:
        return candidate_of(json.loads(text.lstrip("\ufeff")))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _is_candidate(text: str) -> str:
    _candidate(text)
    return text


class Lora(Resource):
    """Also tune vLLM's LoRA kernels, for servers that are started so."""

    max_loras: LoraSize = 1
    """The server's --max-loras."""
    ranks: LoraSizes = (16,)
    """Each server's --max-lora-rank."""


class Tuning(Resource):
    tokens: Tokens | None = None
    """Token counts to tune. The default is 20 from 1 to 16,384. Others stay as they were."""
    effort: Effort = Effort.STANDARD
    """How many configs to try: 48, up to 90, or all."""
    search_space: SearchSpace | None = None
    candidate: Annotated[str, Field(max_length=16_384), AfterValidator(_is_candidate)] | None = None
    """The text of an existing config file, as a candidate to beat."""
    routing: Routing = Routing()
    traffic: TrafficKind = "mixed"
    """What gains are weighted by. mixed follows a server's kv_role. observed reads /metrics."""
    verify: bool = False
    """Also time the whole engine, as the server has it and with the fastest set-up."""
    kernels: bool = True
    """Also measure the plugin's kernels. They are measured anyway if they are applied."""
    compare_backends: bool = False
    """Also time vLLM's other MoE backends, and recommend one in the status."""
    time_limit: Duration | None = None
    """Such as 20m. The tuner then ends with the best that it has verified."""
    reuse: bool = True
    """Take an equal, earlier run in place of tuning again."""


_FOLLOWS = "has(self.workloadRef) || has(self.podSelector)"
_BY_NAME: Any = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
_FUSING = {engine.name for engine in engines_with(Feature.SHARED_EXPERT_FUSION)}
_WITHOUT_EXTRAS = {
    n for n, e in ENGINES.items() if not e.features >= {Feature.LORA, Feature.COMPARE}
}


def _engine_is(names: set[str]) -> str:
    """Return a CEL expression that is true if the job's engine is one of these."""
    terms = [f"has(self.engine) && self.engine.name == '{name}'" for name in sorted(names)]
    terms += ["!has(self.engine)"] if Engine().name in names else []
    return f"({' || '.join(terms)})"


class Spec(Resource):
    model_config = rules(
        (
            "!has(self.model) || !has(self.model.shape) || !has(self.serving) || "
            "(self.serving.dtype == 'auto' && self.serving.quantization == 'auto')",
            "an inline shape has its own dtype, so serving.dtype and quantization must be auto",
        ),
        (
            f"{_FOLLOWS} || has(self.engine) && has(self.engine.image)",
            "give workloadRef, podSelector or engine.image",
        ),
        (
            f"{_FOLLOWS} || has(self.model) || has(self.engine) && has(self.engine.args)",
            "give workloadRef, podSelector, model or engine.args",
        ),
        (
            "!has(self.engine) || !has(self.engine.aliases) || has(self.engine.image)",
            "aliases name one version, so they need engine.image and cannot follow a workloadRef",
        ),
        (
            f"!{_engine_is(_WITHOUT_EXTRAS)} || "
            "!(has(self.lora) || has(self.tuning) && "
            "(self.tuning.compareBackends || self.tuning.verify))",
            f"lora, tuning.verify and tuning.compareBackends are for {titles_with(Feature.LORA)}",
        ),
        (
            f"!has(self.serving) || !has(self.serving.fuseSharedExperts) || "
            f"({_engine_is(_FUSING)} || {_FOLLOWS}) && !(has(self.model) && has(self.model.shape))",
            f"serving.fuseSharedExperts is for {titles_with(Feature.SHARED_EXPERT_FUSION)}, "
            "and an inline shape has sharedExperts for it",
        ),
    )

    model: Model | None = None
    engine: Engine = Engine()
    workload_ref: WorkloadRef | None = None
    pod_selector: PodSelector | None = None
    server: Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")] | None = None
    """Set by a policy. Of the pods that podSelector matches, only this server's count."""
    rank: Annotated[int, Field(ge=0, le=1000)] | None = None
    """Set by a policy. Of one server's jobs that select a pod, the lowest rank has it."""
    parallelism: Annotated[tuple[Parallelism, ...], Field(min_length=1, max_length=8)] = (
        Parallelism(),
    )
    """Each way in which the model is served. The default is the server's own."""
    serving: Serving = Serving()
    devices: (
        Annotated[
            tuple[Device, ...], Field(min_length=1, max_length=16, json_schema_extra=_BY_NAME)
        ]
        | None
    ) = None
    """The GPU types to tune on. The default is every type that the server can land on."""
    tuning: Tuning = Tuning()
    lora: Lora | None = None
    pod: Pod = Pod()
    apply: Apply = Apply()
    rollout: Rollout = Rollout()
    pin: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{4,12}$")]] = Field(
        default_factory=dict, max_length=16
    )
    """By device, an earlier run to serve. The start of its name in the status is enough."""
    retune: Annotated[str, Field(max_length=63)] | None = None
    """Any new text here, such as today's date, forces a new tuning."""
    suspend: bool = False
    """Stops the job's pods, and starts and restarts nothing. The files are still served."""

    @property
    def options(self) -> Options:
        tuning, lora, engine = self.tuning, self.lora, self.engine
        may_pin = self.apply.backend and self.serving.moe_backend == "auto"
        finds_backend = may_pin and Feature.VERIFY in ENGINES[engine.name].features
        plugin = self.apply.plugin and Feature.PLUGIN in ENGINES[engine.name].features
        return Options(
            tokens=tuning.tokens,
            moe_backend=self.serving.moe_backend,
            effort=tuning.effort,
            search_space=tuning.search_space,
            expert_counts=tuning.routing.expert_counts,
            routing=tuning.routing.mode,
            time_limit=seconds_of(tuning.time_limit) if tuning.time_limit else None,
            # Tomorrow that tag may be a version to which one of today's keys is fatal.
            portable=Feature.PORTABLE in ENGINES[engine.name].features
            and any(map(may_move, (engine.image, *engine.aliases))),
            engine=engine.name,
            lora=lora and LoraOptions(max_loras=(lora.max_loras,), ranks=lora.ranks),
            compare_backends=tuning.compare_backends or finds_backend,
            verify=tuning.verify or finds_backend or plugin,
            kernels=tuning.kernels or plugin,
            verify_kernels=plugin and self.apply.kernels,
            decode_kernel=plugin and not self.apply.kernels,
            candidate=None if tuning.candidate is None else _candidate(tuning.candidate),
        )
