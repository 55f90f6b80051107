"""What users write in a MoeTuningJob. The CRD is generated from these, descriptions included."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from moetune._base.schema import Resource
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName, engines_with, titles_with
from moetune._kernel.config import Settings
from moetune._kernel.layer import Layer, Parallelism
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
from moetune_operator._resource.images import may_move
from moetune_operator._resource.names import GpuResource, WorkloadKind

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
ObjectName = Annotated[str, Field(pattern=rf"^{_LABEL}(\.{_LABEL})*$", max_length=253)]
Key = Annotated[str, Field(pattern=r"^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$", max_length=253)]
Image = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][-a-zA-Z0-9._:/@]*$", max_length=240)]
DeviceName = Annotated[str, Field(pattern=rf"^{_LABEL}$", max_length=63)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s$]+$", max_length=500)]
_STEP = r"[^/.][^/]*|\.[^/.][^/]*"  # of a path: anything but . and ..
Strings = Annotated[dict[str, str], Field(max_length=64)]
Argument = Annotated[str, Field(max_length=4096)]


def rules(*pairs: tuple[str, str]) -> ConfigDict:
    """Declare checks for the API server to make, each a CEL expression and its message."""
    validations: Any = [{"rule": rule, "message": message} for rule, message in pairs]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


class ConfigMapRef(Resource):
    name: ObjectName
    key: Key = "config.json"


class SecretRef(Resource):
    name: ObjectName
    key: Key = "token"
    optional: bool | None = None
    """Whether to go on without a token if the Secret or its key does not exist."""


class CaRef(Resource):
    name: ObjectName
    key: Key = "ca.crt"


class Hub(Resource):
    """How to reach the hub. The default is the chart's."""

    endpoint: Url | None = None
    """A mirror."""
    proxy: Url | None = None
    ca_config_map_ref: CaRef | None = None
    """One more certificate authority to trust, in PEM."""


class Claim(Resource):
    name: ObjectName
    path: Annotated[str, Field(pattern=rf"^/?(({_STEP})(/({_STEP}))*/?)?$", max_length=1024)] = ""
    """The model's folder on the volume."""
    reuse_tuned: bool = False
    """Mount it in the GPU pods too, which then reuse what `moetune export` has left there."""


class InlineShape(Layer):
    """The MoE layer of the whole model, before any parallelism."""

    model_config = rules(
        ("self.topK <= self.experts", "topK cannot be more than experts"),
        ("self.dtype == 'fp8_w8a8' || !has(self.blockShape)", "blockShape needs dtype fp8_w8a8"),
    )


class Model(Resource):
    """Where the model's shape comes from. The default is the server's own model."""

    model_config = rules(
        (
            "[has(self.name), has(self.claim), has(self.configMapRef), has(self.shape)]"
            ".exists_one(x, x)",
            "give exactly one of name, claim, configMapRef and shape",
        ),
        (
            "has(self.name) || !(has(self.revision) || has(self.tokenSecretRef) || has(self.hub))",
            "revision, tokenSecretRef and hub need name",
        ),
    )

    name: Annotated[str, Field(pattern=r"^\w[-.\w]*(/\w[-.\w]*)?$", max_length=200)] | None = None
    """A model on the Hugging Face hub."""
    revision: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Its branch, tag or commit."""
    token_secret_ref: SecretRef | None = None
    """A hub token, for a gated or private model."""
    hub: Hub | None = None
    claim: Claim | None = None
    """A PersistentVolumeClaim that holds the model. It is mounted read-only."""
    config_map_ref: ConfigMapRef | None = None
    """A ConfigMap that holds the model's config.json."""
    shape: InlineShape | None = None

    def __str__(self) -> str:
        if self.shape:
            return f"E={self.shape.experts},N={self.shape.intermediate}"
        if self.claim:
            return f"pvc/{self.claim.name}/{self.claim.path.strip('/')}".rstrip("/")
        return f"configmap/{self.config_map_ref.name}" if self.config_map_ref else str(self.name)


class Engine(Resource):
    name: EngineName = EngineName.VLLM
    image: Image = Field(default_factory=str)
    """The image that serves. Its kernel is timed, and only its containers get the files."""
    aliases: Annotated[tuple[Image, ...], Field(max_length=16)] = ()
    """Other names of the same image, as in a mirror."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """The default is the workload's, or else that of Kubernetes."""
    args: Annotated[tuple[Argument, ...], Field(max_length=128)] = ()
    """The server's arguments, in place of those of a workload or its pods."""


class WorkloadRef(Resource):
    """A workload in this namespace. What the job does not set is taken from it, as it changes."""

    kind: WorkloadKind = "Deployment"
    name: ObjectName
    container: Annotated[str, Field(pattern=rf"^{_LABEL}$", max_length=63)] | None = None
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


class Rollout(Resource):
    policy: Literal["Never", "OnChange"] = "Never"
    """OnChange restarts a workload of the job's pods once when the files for its pods change."""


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


def _is_duration(text: str) -> str:
    seconds_of(text)
    return text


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
    compare_backends: bool = False
    """Also time vLLM's other MoE backends, and recommend one in the status."""
    time_limit: Annotated[str, Field(pattern=DURATION), AfterValidator(_is_duration)] | None = None
    """Such as 20m. The tuner then ends with the best that it has verified."""
    reuse: bool = True
    """Take an equal, earlier run in place of tuning again."""


class Toleration(Resource):
    key: str | None = None
    operator: Literal["Exists", "Equal"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class Amounts(Resource):
    cpu: int | str | None = None
    memory: int | str | None = None


class Resources(Resource):
    requests: Amounts | None = None
    limits: Amounts | None = None


class SecretKey(Resource):
    name: ObjectName
    key: Key


class EnvSource(Resource):
    secret_key_ref: SecretKey


class EnvVar(Resource):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$", max_length=253)]
    value: str | None = None
    value_from: EnvSource | None = None


class NameRef(Resource):
    name: ObjectName


class Pod(Resource):
    """Settings for the job's pods. The list is closed, so that none can gain privileges."""

    tolerations: Annotated[tuple[Toleration, ...], Field(max_length=32)] = ()
    resources: Resources | None = None
    """Replaces the chart's CPU and memory for GPU pods. More CPUs compile faster."""
    labels: Strings = Field(default_factory=dict)
    annotations: Strings = Field(default_factory=dict)
    env: Annotated[tuple[EnvVar, ...], Field(max_length=64)] = ()
    """Set here the server's variables that change its choice of kernel."""
    priority_class_name: ObjectName | None = None
    runtime_class_name: ObjectName | None = None
    """For GPU pods."""
    image_pull_secrets: Annotated[tuple[NameRef, ...], Field(max_length=16)] = ()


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
            "!(has(self.lora) || has(self.tuning) && self.tuning.compareBackends)",
            f"lora and tuning.compareBackends are for {titles_with(Feature.LORA)}",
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
            compare_backends=tuning.compare_backends,
            candidate=None if tuning.candidate is None else _candidate(tuning.candidate),
        )
