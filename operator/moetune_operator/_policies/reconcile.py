"""Reconciles all policies together, since only one of them holds each pod."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import product

from kubernetes.dynamic.exceptions import DynamicApiError, NotFoundError

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.client import Api, refusal
from moetune_operator._kube.nodes import Node
from moetune_operator._policies.assessment import Assessment
from moetune_operator._policies.default_policy import keep_default_policy
from moetune_operator._policies.departures import Departures
from moetune_operator._policies.discovery import Found, Policy, discover
from moetune_operator._policies.jobs import OwnedJob, build_job, from_pods, job_name
from moetune_operator._policies.merge import updated
from moetune_operator._policies.status import Row, absent_row, held_row, policy_status, row_of
from moetune_operator._policies.survey import SurveyResult, requester_key, survey
from moetune_operator._resource.names import KIND, POLICY_KIND, Key, Manifest
from moetune_operator._resource.policy import PolicyStatus
from moetune_operator._runtime.metrics import StatusSummary
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import ReconcileResult
from moetune_operator._tasks.requests import RequestRegistry

logger = logging.getLogger("moetune")

ALL_POLICIES: Key = "", "policies"
_CATCH_UP_SECONDS = 300  # the longest that a new controller keeps the last one's statuses


@dataclass(frozen=True)
class Cluster:
    pods: Mapping[str, Sequence[tuple[ServingPod, str | None]]]  # as `discover` takes them
    nodes: Sequence[Node]
    jobs: Mapping[Key, StatusSummary]
    owned: Mapping[Key, OwnedJob]  # by the job's key


class PolicyReconciler:
    def __init__(
        self,
        api: Api,
        requests: RequestRegistry,
        settings: Settings,
        wrote: Callable[[Manifest], None],
    ) -> None:
        self._api, self._requests, self._settings, self._wrote = api, requests, settings, wrote
        self.departures = Departures(api, settings.timers.departure)
        self.statuses: dict[str, PolicyStatus] = {}  # by name, for the metrics
        self._nodes: Sequence[Node] = ()
        # By requester: what its last survey was made from, and that survey's result.
        self._assessed: dict[Key, tuple[object, SurveyResult]] = {}
        self._catching_up_until: float | None = None

    def read_policies(self) -> list[Manifest]:
        """Return the policies, the oldest first, once the chart's own is in place."""
        try:
            bodies = self._api.select(POLICY_KIND, "", "")
        except NotFoundError:  # The definition is not installed.
            return []
        try:
            if keep_default_policy(self._api, self._settings.default_policy, bodies):
                bodies = self._api.select(POLICY_KIND, "", "")
        except DynamicApiError as error:
            logger.warning("Cannot write the chart's policy: %s", refusal(error))
        return [each for each in bodies if "deletionTimestamp" not in each["metadata"]]

    def reconcile(self, bodies: Sequence[Manifest], cluster: Cluster) -> ReconcileResult:
        policies = {each.name: each for each in map(Policy.of, bodies)}
        by_labels = any(each.raw_spec.get("namespaceSelector") for each in policies.values())
        labels = self._namespace_labels() if by_labels else {}
        servers = discover(list(policies.values()), cluster.pods, labels)
        ours = [found for found in servers if not found.users_job]
        assessments = self._assess(ours, cluster.nodes)
        jobs, unused = _matched(ours, cluster.owned)
        rows: dict[str, list[Row]] = {name: [] for name in policies}
        for found in servers:
            if found.users_job:
                summary = cluster.jobs.get((found.namespace, found.users_job))
                row = passed_over = row_of(found, Assessment(), found.users_job, summary, "")
            else:
                row = self._serve(found, assessments[found.key], jobs.get(found.key), cluster)
                passed_over = held_row(found)
            rows[found.policy.name].append(row)
            for other in found.others:
                rows[other.name].append(passed_over)
        delays: list[float] = [self._settings.timers.namespaces] if by_labels else []
        self.departures.keep_only(unused)
        held = {(found.namespace, found.server, found.policy.name) for found in ours}
        for (namespace, _), job in unused.items():
            names = (name for name in job.policies if (namespace, job.server, name) not in held)
            owners = [policies[name] for name in names if name in policies]
            here = [p for p in owners if p.selects("namespaceSelector", labels.get(namespace, {}))]
            left = self._absent(here, namespace, job, cluster)
            if left is None or left > 0:
                summary = cluster.jobs.get((namespace, job.name), StatusSummary())
                rows[here[0].name].append(absent_row(namespace, job.name, job.workloads, summary))
                delays += [left] if left else []
        if catching_up := self._seconds_to_catch_up():
            delays.append(catching_up)
        written = [
            self._write_status(body, rows[body["metadata"]["name"]], keep=catching_up > 0)
            for body in bodies
        ]
        self.statuses = {name: each for name, each in self.statuses.items() if name in policies}
        has_error = any(row.is_stalled and not row.job for each in rows.values() for row in each)
        return ReconcileResult(all(written) and not has_error, min(delays, default=None))

    def _seconds_to_catch_up(self) -> float:
        """Return how much longer a new controller waits for its tasks' first answers."""
        if all(each.is_answered for _, each in self._assessed.values()):
            self._catching_up_until = 0
        elif self._catching_up_until is None:  # Only now, since a standby may have waited long.
            self._catching_up_until = time.monotonic() + _CATCH_UP_SECONDS
        return max(0, self._catching_up_until - time.monotonic())

    def _namespace_labels(self) -> dict[str, Mapping[str, str]]:
        if names := self._settings.watch_namespaces:
            found = list(filter(None, (self._api.get("Namespace", "", name) for name in names)))
        else:
            found = list(self._api.scan("Namespace"))
        return {each["metadata"]["name"]: each["metadata"].get("labels", {}) for each in found}

    def _assess(self, servers: Collection[Found], nodes: Sequence[Node]) -> dict[Key, Assessment]:
        is_new, self._nodes = nodes != self._nodes, nodes
        before, self._assessed = self._assessed, {}
        for found in servers:
            states = self._requests.states(key := requester_key(found))
            if (known := before.pop(key, None)) is None or is_new or known[0] != (found, states):
                result = survey(found, nodes, states, self._settings)
                self._requests.set_requests(key, result.requests)
                known = (found, states), result
            self._assessed[key] = known
        for key in before:
            self._requests.set_requests(key, [])
        self._requests.mark_synced(ALL_POLICIES)
        return {found.key: self._assessed[requester_key(found)][1].assessment for found in servers}

    def _serve(
        self, found: Found, assessment: Assessment, job: OwnedJob | None, cluster: Cluster
    ) -> Row:
        """Create, update or delete a server's job. One that exists outlasts a passing doubt."""
        policy, namespace = found.policy, found.namespace
        is_wanted = assessment.tunable or (job and assessment.tunable is None)
        if policy.mode == "Survey" or not is_wanted:
            if job:
                self._api.delete(KIND, namespace, job.name, job.uid)
            return row_of(found, assessment, None, None, "")
        taken = (key[1] for key in cluster.owned if key[0] == namespace)
        name = job.name if job else job_name(found, set(taken))
        engine = args.engine if (args := found.pods[0].serving.server.args) else ""
        facts = found.server, engine, found.workloads, from_pods(found)
        error = self._write(build_job([policy, *found.others], (namespace, name), *facts), job)
        summary = None if error else cluster.jobs.get((namespace, name), StatusSummary())
        return row_of(found, assessment, None if error and not job else name, summary, error)

    def _absent(
        self, policies: Sequence[Policy], namespace: str, job: OwnedJob, cluster: Cluster
    ) -> float | None:
        """Keep or delete a job whose server has no pods. Return any seconds that it has left."""
        left: float | None = 0
        if policies and policies[0].mode != "Survey":
            with_pods = {pod.owner for pod, _ in cluster.pods.get(namespace, ())}
            left = self.departures.seconds_left((namespace, job.name), job.workloads, with_pods)
        if left is None or left > 0:
            facts = job.server, job.engine, job.workloads, job.from_pods
            self._write(build_job(policies, (namespace, job.name), *facts), job)
        else:
            self._api.delete(KIND, namespace, job.name, job.uid)
        return left

    def _write(self, wanted: Manifest, known: OwnedJob | None) -> str:
        """Bring a job up to date. Return why that failed, which holds up no other server."""
        namespace, name = wanted["metadata"]["namespace"], wanted["metadata"]["name"]
        new = OwnedJob.of(wanted)
        if known and new and (known.written, known.workloads) == (new.written, new.workloads):
            return ""
        try:
            if (present := self._api.get(KIND, namespace, name)) is None:
                self._api.create(wanted)
            elif OwnedJob.of(present) is None:
                return f"A job of another owner has the name {name}."
            elif (body := updated(present, wanted)) != present:
                self._api.replace(body)
        except DynamicApiError as error:
            return f"Its job cannot be written: {refusal(error)}"
        return ""

    def _write_status(self, body: Manifest, rows: Sequence[Row], *, keep: bool) -> bool:
        """Write a policy's status. With `keep`, one that is of its current spec stays."""
        policy, before = Policy.of(body), PolicyStatus.model_validate(body.get("status") or {})
        is_kept = keep and before.observed_generation == policy.generation
        status = before if is_kept else policy_status(policy, rows, before, datetime.now(UTC))
        self.statuses[policy.name] = status
        if status == before:
            return True
        whole = body | {"apiVersion": policy.reference["apiVersion"], "kind": POLICY_KIND}
        if written := self._api.write_status(whole, status.manifest()):
            self._wrote(written)
        return written is not None


def _matched(
    servers: Sequence[Found], owned: Mapping[Key, OwnedJob]
) -> tuple[dict[Key, OwnedJob], dict[Key, OwnedJob]]:
    """Return the job of each server that has one, and the other jobs by their own keys.

    A server takes its policy's job, or else one that it had under another policy.
    """
    left: dict[Key, list[OwnedJob]] = {}
    for (namespace, _), job in sorted(owned.items()):
        left.setdefault((namespace, job.server), []).append(job)
    jobs: dict[Key, OwnedJob] = {}
    for takes_any, found in product((False, True), servers):
        alike = [] if found.key in jobs else left.get((found.namespace, found.server), [])
        if own := [job for job in alike if takes_any or job.policies[0] == found.policy.name]:
            jobs[found.key] = own[0]
            alike.remove(own[0])
    return jobs, {(key[0], job.name): job for key, alike in left.items() for job in alike}
