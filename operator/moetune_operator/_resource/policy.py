"""What admins write in a MoeTuningPolicy, and what the operator writes in its status."""

from typing import Annotated, Literal

from pydantic import Field

from moetune._base.schema import Resource
from moetune_operator._resource.fields import Image
from moetune_operator._resource.pod import Pod
from moetune_operator._resource.spec import Apply, PodSelector, Rollout, Tuning
from moetune_operator._resource.status import BY_TYPE, Condition


class EngineTemplate(Resource):
    next_images: Annotated[tuple[Image, ...], Field(max_length=16)] = ()
    """Images to tune ahead of an upgrade. Each server gets the first two of its own repository."""


class JobTemplate(Resource):
    """These sections of each MoeTuningJob that the policy makes."""

    engine: EngineTemplate = EngineTemplate()
    tuning: Tuning = Tuning()
    apply: Apply = Apply()
    rollout: Rollout = Rollout()
    pod: Pod = Pod()


class PolicySpec(Resource):
    mode: Literal["Survey", "Tune", "Serve"] = "Survey"
    """Survey lists the servers, and uses no GPU. Tune also measures them. Serve also mounts."""
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    """Of the policies that select a pod, the highest holds it, and of equals the oldest."""
    namespace_selector: Annotated[
        PodSelector, Field(description="The namespaces to look in. The default is all.")
    ] = PodSelector()
    pod_selector: Annotated[
        PodSelector, Field(description="The pods with GPUs to look at. The default is all.")
    ] = PodSelector()
    template: JobTemplate = JobTemplate()


class SurveyedServer(Resource):
    """The pods of one namespace that run the same model with the same flags."""

    namespace: str
    workloads: tuple[str, ...]
    """The first few."""
    more_workloads: int | None = None
    pods: int
    gpus: int | None = None
    policy: str | None = None
    """Set if another policy holds it."""
    engine: str | None = None
    model: str | None = None
    layer: str | None = None
    """One rank's MoE layer."""
    likely_backend: str | None = None
    """On the GPU types that it can land on. Only a tuning can tell for sure."""
    tunable: bool | None = None
    """Whether there is anything to tune. It is left out while that is not known."""
    helps: tuple[str, ...] | None = None
    """What could make it faster."""
    reason: str | None = None
    """Why it is skipped, or why its job is not Ready."""
    job: str | None = None
    gain: str | None = None
    needs: str | None = None


class PolicyStatus(Resource):
    observed_generation: int = 0
    conditions: Annotated[tuple[Condition, ...], Field(json_schema_extra=BY_TYPE)] = ()
    found: int = 0
    """How many distinct servers there are."""
    tunable: int = 0
    jobs_ready: str | None = None
    message: str | None = None
    servers: tuple[SurveyedServer, ...] = ()
    """At most 1,000: those with a problem first, and then those with the most GPUs."""
