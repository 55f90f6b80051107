"""Collects a job's or a policy's requests for tasks, and looks up their answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from moetune._base.schema import digest
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.manifests import TASK_KEY_LENGTH, task_of
from moetune_operator._tasks.state import SUCCEEDED, JobTemplate, TaskRequest, TaskState

UNANSWERED = TaskState("Pending", "Starting", "Asking for a run.")


class Requester(NamedTuple):
    key: Key
    uid: str
    generation: int
    reference: Manifest  # as an owner reference

    @property
    def namespace(self) -> str:
        return self.key[0]


class TaskRequests:
    def __init__(
        self, job: Requester, states: Mapping[str, TaskState], settings: Settings, *, paused: bool
    ) -> None:
        self._job, self._states, self._settings = job, states, settings
        self._paused = paused
        self.all: list[TaskRequest] = []
        self.is_answered = True

    def ask(
        self,
        identity: object,
        job_template: JobTemplate,
        *,
        allow_reuse: bool = True,
        scopes: tuple[str, ...] = (),
    ) -> TaskState:
        job = self._job
        namespace = self._settings.namespace if job_template.shared else job.namespace
        task = namespace, digest(identity, length=TASK_KEY_LENGTH)
        request = TaskRequest(
            tuning_job=job.key,
            task=task,
            id=digest(job.uid, job.generation, task, length=12),
            owner=job.reference,
            job_template=job_template,
            paused=self._paused,
            allow_reuse=allow_reuse,
            scopes=scopes,
        )
        self.all.append(request)
        self.is_answered &= request.id in self._states
        return self._states.get(request.id, UNANSWERED)

    def retain_job(
        self, name: str | None, *, shared: bool, wants_address: bool = False
    ) -> TaskState | None:
        """Request that a batch Job is not deleted. Return the state of its upload, if wanted."""
        if not (name and (key := task_of(name))):
            return None
        task = self._settings.namespace if shared else self._job.namespace, key
        request = TaskRequest(self._job.key, task, digest(self._job.uid, name), self._job.reference)
        self.all.append(replace(request, retain_job=name, wants_address=wants_address))
        return self._states.get(request.id, replace(SUCCEEDED, uploading=True))
