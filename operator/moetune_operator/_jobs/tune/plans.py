"""Has pods read the configs of a job's model and its servers' models, and finds their shapes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from moetune._base.errors import MoetuneError, UnsureError
from moetune._base.schema import explain
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.layer import Layer
from moetune._kernel.serving import Overrides
from moetune._kernel.shape import Shape
from moetune._planning.drafts import draft_files
from moetune._planning.fields import CONFIG, family_of
from moetune._planning.server_args import ServerArgs
from moetune._planning.sharding import shard
from moetune._records.server import LayerFlags, ServerWork, pack, unpack
from moetune._records.task import LAYERS, PlanWork
from moetune_operator._jobs.tune.target import Target
from moetune_operator._resource.model import Model
from moetune_operator._runtime.actions import one_line
from moetune_operator._tasks import pod_specs
from moetune_operator._tasks.requests import TaskRequests
from moetune_operator._tasks.state import TaskState

_MAX_PLAN = 2**14  # characters of a planning pod's output, which is twice what 16 layers take
_MAX_OTHER_MODELS = 4  # that are read for one job's pods


@dataclass(frozen=True)
class ModelPlan:
    layers: Sequence[Layer]
    files: str = ""  # the model's configs, packed
    problem: str = ""  # why there are no layers
    cause: str = ""  # the name of that error's class


@dataclass(frozen=True)
class JobPlan:
    shapes: tuple[Shape, ...]  # With `server`, the engine may find others.
    server: ServerWork | None = None

    @property
    def family(self) -> str:
        """The model's type, if the engine is to be asked."""
        with suppress(MoetuneError, AttributeError, RecursionError):
            return family_of(
                unpack(self.server.packed_files if self.server else "").get(CONFIG, {})
            )
        return ""


class Plans:
    def __init__(self, target: Target, requests: TaskRequests) -> None:
        self._target, self._spec, self._requests = target, target.spec, requests
        self._read: dict[str, ModelPlan | TaskState] = {}

    def of_job(self) -> JobPlan | TaskState:
        """Return what to tune, or a state that says why that is not known."""
        spec, layouts = self._spec, self._target.layouts
        assert spec.model is not None
        try:
            if layouts and all(each.why_no_file for each in layouts):
                layouts[0].check_reads_files()
        except MoetuneError as error:
            return replace(_failed(str(error)), cause=type(error).__name__)
        overrides = Overrides(**spec.serving.model_dump(by_alias=False, exclude={"moe_backend"}))
        plan = (
            ModelPlan([spec.model.shape])
            if spec.model.shape
            else self._model(spec.model, overrides, layouts)
        )
        if isinstance(plan, TaskState):
            return plan
        # The job's own types need not be any that the engine has a flag for.
        is_as_served = bool(layouts) and overrides == layouts[0].overrides()
        will_ask = is_as_served and Feature.ASK in ENGINES[spec.engine.name].features
        files, problem = plan.files if will_ask else "", plan.problem
        shapes: tuple[Shape, ...] = ()
        try:
            shapes = tuple(
                shard(plan.layers, spec.parallelism, spec.engine.name, lora=bool(spec.lora))
            )
            spec.options.check(shapes)
        except UnsureError as error:
            plan, problem = replace(plan, cause=UnsureError.__name__), str(error)
        except MoetuneError as error:
            return _failed(str(error))
        if not shapes and not (files and plan.cause == UnsureError.__name__):
            failure = _failed(problem or "The plan was refused: it has no layers.")
            return replace(failure, cause=plan.cause)
        variables = dict(self._target.variables)
        limit = self._target.token_limit
        if not (files or variables or limit or (is_as_served and not spec.model.shape)):
            return JobPlan(shapes)
        flags = tuple(dict.fromkeys(each.for_tuner() for each in layouts)) if files else ()
        if isinstance(whole := files and self._with_drafts(files), TaskState):
            return whole
        server = ServerWork(
            flags=flags,
            variables=variables,
            packed_files=whole,
            plan_error=problem,
            token_limit=limit,
        )
        return JobPlan(shapes, server)

    def _with_drafts(self, packed: str) -> str | TaskState:
        """Add the configs of the servers' draft models. One that cannot be read is left out."""
        drafts: dict[str, Any] = {}
        for name in sorted(filter(None, {each.draft_model for each in self._target.layouts})):
            model = self._target.sources.find(name)
            plan = model and self._model(self._on_own_hub(model), Overrides(), ())
            if isinstance(plan, TaskState) and plan.phase != "Failed":
                return plan
            with suppress(MoetuneError):
                drafts |= (
                    draft_files(name, unpack(plan.files)) if isinstance(plan, ModelPlan) else {}
                )
        with suppress(MoetuneError):
            return pack(unpack(packed) | drafts) if drafts else packed
        return packed

    def of_server(self, model: Model, args: ServerArgs) -> ModelPlan | TaskState:
        """Return the layers of the model that one of the job's pods runs."""
        return self._model(self._on_own_hub(model), args.overrides(), [args])

    def _on_own_hub(self, model: Model) -> Model:
        """Return a server's model with what the job says of how to reach it."""
        own = self._spec.model
        if own and (str(own), own.revision) == (str(model), model.revision):
            return own
        is_on_hub = own and own.name and model.name
        return (
            model.model_copy(update={"hub": model.hub or own.hub}) if own and is_on_hub else model
        )

    def _model(
        self, model: Model, overrides: Overrides, layouts: Sequence[ServerArgs]
    ) -> ModelPlan | TaskState:
        spec = self._spec
        # The layouts differ at most in whether they run the draft layers.
        every = (each.layer_flags for each in layouts)
        flags = max(every, key=lambda each: each.draft, default=LayerFlags())
        work = PlanWork(model="", overrides=overrides, flags=flags)
        if (key := f"{model.manifest()} {work}") not in self._read:
            if len(self._read) > _MAX_OTHER_MODELS:
                return _failed("The job's pods run too many different models.")
            # A ConfigMap or a branch may have changed, so each new tuning reads the model again.
            fields = {"model", "parallelism", "serving", "tuning", "retune"}
            asked = spec.model_dump(include=fields, exclude_defaults=True), spec.engine.image
            pod = spec.pod.model_dump(exclude_defaults=True)
            identity: object = self._requests.owner["uid"], asked, pod, key
            if spec.server:  # A policy and all its jobs in a namespace read each model once.
                identity = key, pod, spec.retune
            job_template = pod_specs.plan_template(spec, self._requests.settings, model, work)
            self._read[key] = _parsed(self._requests.ask(identity, job_template))
        return self._read[key]


def _parsed(state: TaskState) -> ModelPlan | TaskState:
    if state.phase in ("Pending", "Running"):
        return replace(state, reason="Planning", message="Reading the model's config.")
    if state.phase != "Succeeded":
        return replace(state, reason="PlanFailed") if state.phase == "Failed" else state
    try:
        layers = LAYERS.validate_json(state.output[:_MAX_PLAN])
    except ValidationError as error:
        return _failed(f"The plan was refused: {explain(error)}.")
    return ModelPlan(layers, state.model_files, state.message, state.cause)


def _failed(message: str) -> TaskState:
    return TaskState("Failed", "PlanFailed", one_line(message))
