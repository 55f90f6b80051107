"""Assesses one of a policy's servers, by the same steps with which its job would begin."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.schema import explain
from moetune_operator._jobs.tune.plans import Plans
from moetune_operator._jobs.tune.target import follow_pods, resolve
from moetune_operator._kube.nodes import Node
from moetune_operator._policies.assessment import Assessment, assess, gpu_types, why_skipped
from moetune_operator._policies.discovery import Found
from moetune_operator._policies.jobs import job_spec
from moetune_operator._resource.names import Key
from moetune_operator._resource.spec import Spec
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.requests import TaskRequests
from moetune_operator._tasks.state import TaskRequest, TaskState

REQUESTER_PREFIX = "policy_"  # No job's name has an underscore.
PLANNING = "Reading the model's config."


def requester_key(found: Found) -> Key:
    return found.namespace, REQUESTER_PREFIX + found.key[1]


class SurveyResult(NamedTuple):
    assessment: Assessment
    requests: Sequence[TaskRequest] = ()
    is_answered: bool = True  # whether each of those requests has a state yet


def survey(
    found: Found, nodes: Sequence[Node], states: Mapping[str, TaskState], settings: Settings
) -> SurveyResult:
    """Return the assessment, and the request for a pod that reads the model's config."""
    policy, followed = found.policy, follow_pods(found.pods)
    server = followed.containers[0].server
    assert server.args is not None
    if why := why_skipped(server):
        return SurveyResult(Assessment(False, why))
    try:
        spec = Spec.model_validate(job_spec(policy, found.server, server.args.engine))
        target = resolve(spec, followed, nodes, None, settings)
    except ValidationError as error:
        why = f"The policy's template is not valid: {explain(error)}."
        return SurveyResult(Assessment(None, why))
    except MoetuneError as error:
        return SurveyResult(Assessment(None, str(error)))
    key = requester_key(found)
    requests = TaskRequests(key, policy.reference, policy.generation, states, settings)
    plan = Plans(target, requests).of_job()
    if isinstance(plan, TaskState):
        is_settled = plan.phase == "Failed" and bool(plan.cause)
        assessment = Assessment(False if is_settled else None, plan.message)
    else:
        assessment = assess(server, plan.shapes, gpu_types(target.placements, nodes), plan.family)
    return SurveyResult(assessment, requests.all, requests.is_answered)
