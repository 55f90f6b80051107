"""Holds what the reconcilers of jobs and of tasks share."""

from collections.abc import Callable

from moetune_operator._kube.client import Api
from moetune_operator._kube.name_index import NameIndex
from moetune_operator._resource.names import Key
from moetune_operator._runtime.own_writes import OwnWrites
from moetune_operator._runtime.restart_slots import RestartSlots
from moetune_operator._runtime.run_store import RunStore
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.gpu_queue import GpuQueue
from moetune_operator._tasks.requests import RequestRegistry

Wake = Callable[[Key], None]  # queues a reconcile, from any thread


class Services:
    def __init__(self, api: Api, settings: Settings, wake_job: Wake, wake_task: Wake) -> None:
        self.api, self.settings = api, settings
        self.name_index, self.own_writes = NameIndex(api), OwnWrites()
        self.run_store = RunStore(settings)
        self.requests = RequestRegistry(wake_job, wake_task)
        self.gpu_queue = GpuQueue(settings.max_gpus, wake_task)
        self.slots = RestartSlots(settings.max_restarts, wake_job)
