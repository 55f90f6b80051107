"""Holds a decision while its steps make it. Each may add actions, and fill in the status."""

from moetune_operator._jobs.actions import JobAction, Observation
from moetune_operator._jobs.observe.run_records import read_records
from moetune_operator._resource.spec import Spec
from moetune_operator._runtime.actions import ActionPlan
from moetune_operator._runtime.settings import Settings


class Draft:
    def __init__(self, seen: Observation, spec: Spec, settings: Settings) -> None:
        self.seen, self.job, self.settings = seen, seen.job, settings
        self.spec, self.status = spec, seen.job.status
        self.plan = ActionPlan[JobAction](seen.errors)
        self.records = read_records(seen.job, seen.config_maps.values())
        self.runs = [saved.run for saved in self.records.runs]  # the newest first

    def update(self, **fields: object) -> None:
        self.status = self.status.model_copy(update=fields)
