"""What users write in a MoeTuningJob. The CRD is generated from these, descriptions included."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from moetune._bench import Routing as RoutingMode
from moetune._layer import Layer, Parallelism
from moetune._options import (
    DURATION,
    BackendName,
    Effort,
    ExpertCounts,
    Options,
    SearchSpace,
    Tokens,
    seconds_of,
)
from moetune._schema import Resource
from moetune._serving import Overrides
from moetune_operator._images import may_move

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
ObjectName = Annotated[str, Field(pattern=rf"^{_LABEL}(\.{_LABEL})*$", max_length=253)]
Key = Annotated[str, Field(pattern=r"^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$", max_length=253)]
Image = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][-a-zA-Z0-9._:/@]*$", max_length=240)]
Strings = Annotated[dict[str, str], Field(max_length=64)]


def rules(*pairs: tuple[str, str]) -> ConfigDict:
    """Checks that the API server makes, each a CEL expression and its message."""
    validations: Any = [{"rule": rule, "message": message} for rule, message in pairs]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


class ConfigMapRef(Resource):
    name: ObjectName
    key: Key = "config.json"


class SecretRef(Resource):
    name: ObjectName
    key: Key = "token"


class InlineShape(Layer):
    """The MoE layer of the whole model, before any parallelism."""

    model_config = rules(
        ("self.topK <= self.experts", "topK cannot be more than experts"),
        ("self.dtype == 'fp8_w8a8' || !has(self.blockShape)", "blockShape needs dtype fp8_w8a8"),
    )


class Model(Resource):
    """Where the model's shape comes from. No weights are needed."""

    model_config = rules(
        (
            "[has(self.name), has(self.configMapRef), has(self.shape)].exists_one(x, x)",
            "give exactly one of name, configMapRef and shape",
        ),
        (
            "has(self.name) || !(has(self.revision) || has(self.tokenSecretRef))",
            "revision and tokenSecretRef need name",
        ),
    )

    name: Annotated[str, Field(pattern=r"^\w[-.\w]*(/\w[-.\w]*)?$", max_length=200)] | None = None
    """A model on the Hugging Face hub."""
    revision: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Its branch, tag or commit."""
    token_secret_ref: SecretRef | None = None
    """A hub token, for a gated or private model."""
    config_map_ref: ConfigMapRef | None = None
    """A ConfigMap that holds the model's config.json."""
    shape: InlineShape | None = None

    def __str__(self) -> str:
        if self.shape:
            return f"E={self.shape.experts},N={self.shape.intermediate}"
        return f"configmap/{self.config_map_ref.name}" if self.config_map_ref else str(self.name)


class Engine(Resource):
    name: Literal["vllm"] = "vllm"
    image: Image
    """The image that serves. Its kernel is timed, and only its containers get the files."""
    aliases: Annotated[tuple[Image, ...], Field(max_length=16)] = ()
    """Other names of the same image, as in a mirror."""


class Serving(Overrides):
    """How the server is started."""

    moe_backend: BackendName = "auto"
    """Its --moe-backend, which decides whether it reads the files."""


class Device(Resource):
    name: Annotated[str, Field(pattern=rf"^{_LABEL}$", max_length=63)]
    node_selector: Annotated[dict[str, str], Field(min_length=1, max_length=16)]
    """Labels of the nodes that have this GPU type."""
    gpus: Annotated[int, Field(ge=1, le=16)] = 1
    """GPUs to spread the timing over."""


class Routing(Resource):
    mode: RoutingMode = RoutingMode.BOTH
    """What configs are judged under. With one alone, they may be slower under the other."""
    expert_counts: ExpertCounts | None = None
    """How many tokens each expert got in service. Takes the place of the built-in skew."""


def _is_duration(text: str) -> str:
    seconds_of(text)
    return text


class Tuning(Resource):
    tokens: Tokens | None = None
    """Token counts to tune. The default is 20 from 1 to 16,384. Others keep vLLM's choice."""
    effort: Effort = Effort.STANDARD
    """How many configs to try: 48, 144, or all."""
    search_space: SearchSpace | None = None
    routing: Routing = Routing()
    time_limit: Annotated[str, Field(pattern=DURATION), AfterValidator(_is_duration)] | None = None
    """Such as 20m. The tuner then ends with the best that it has verified."""
    reuse: bool = True
    """Take an equal run of this namespace from the bucket, in place of tuning again."""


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


_BY_NAME: Any = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}


class Spec(Resource):
    model_config = rules(
        (
            "!has(self.model.shape) || !has(self.serving) || "
            "(self.serving.dtype == 'auto' && self.serving.quantization == 'auto')",
            "an inline shape has its own dtype, so serving.dtype and quantization must be auto",
        )
    )

    model: Model
    engine: Engine
    parallelism: Annotated[tuple[Parallelism, ...], Field(min_length=1, max_length=8)] = (
        Parallelism(),
    )
    """Each way in which the model is served. Each needs a file of its own."""
    serving: Serving = Serving()
    devices: (
        Annotated[
            tuple[Device, ...], Field(min_length=1, max_length=16, json_schema_extra=_BY_NAME)
        ]
        | None
    ) = None
    """The GPU types to tune on. The default is every type in the cluster."""
    tuning: Tuning = Tuning()
    pod: Pod = Pod()

    @property
    def options(self) -> Options:
        tuning = self.tuning
        return Options(
            tokens=tuning.tokens,
            moe_backend=self.serving.moe_backend,
            effort=tuning.effort,
            search_space=tuning.search_space,
            expert_counts=tuning.routing.expert_counts,
            routing=tuning.routing.mode,
            time_limit=seconds_of(tuning.time_limit) if tuning.time_limit else None,
            # Tomorrow that tag may be a version to which one of today's keys is fatal.
            portable=any(map(may_move, (self.engine.image, *self.engine.aliases))),
        )
