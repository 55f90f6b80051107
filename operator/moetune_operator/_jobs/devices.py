"""Chooses the GPU types that a job tunes on. It has no side effects."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from moetune_operator._kube.nodes import GPU_LABELS, Node, discover
from moetune_operator._resource.names import GPU_RESOURCES
from moetune_operator._resource.spec import Device, Spec
from moetune_operator._resource.status import LeftOut, Status
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.pod_specs import gpu_tolerations
from moetune_operator._tasks.state import TaskState


@dataclass(frozen=True)
class Devices:
    tuned: list[Device]
    discovered: tuple[Device, ...] = ()
    left_out: tuple[LeftOut, ...] = ()

    @property
    def blocker(self) -> TaskState | None:
        if self.tuned:
            return None
        message = (
            f"No GPU node was found: none has both a resource such as {GPU_RESOURCES[0]} and a "
            f"label such as {GPU_LABELS[0]}. Add one, or set spec.devices."
        )
        if self.left_out:
            message = f"{self.left_out[0].name} is left out: {self.left_out[0].reason}."
        return TaskState("Blocked", "NoGpuNode", message)


def choose_devices(
    spec: Spec,
    status: Status,
    nodes: Collection[Node],
    settings: Settings,
    is_done: Callable[[Device], bool],
    *,
    same_work: bool,
) -> Devices:
    """Return the job's devices.

    `same_work` says that neither the spec nor the image has changed since `status` was written.
    """
    if spec.devices:
        return Devices(list(spec.devices))
    declared = settings.gpu_types
    found, left_out = discover(nodes, gpu_tolerations(spec, settings), declared)
    names = {device.name for device in (*declared, *found)}
    # A node that has just joined offers no GPU until its driver is ready.
    usable = [node for node in nodes if node.resource]
    absent = [
        device
        for device in status.discovered or ()
        if device.name not in names and not any(node.matches(device) for node in usable)
    ]
    begun = {device.name for device in status.devices if device.job and same_work}
    # A type that has left for good must not hold Ready back for ever, so it gets no new work.
    kept = [device for device in absent if device.name in begun or is_done(device)]
    remembered = sorted([*found, *(kept if names or kept else absent)], key=lambda d: d.name)
    names |= {device.name for device in remembered}
    return Devices(
        sorted([*declared, *remembered], key=lambda device: device.name),
        tuple(remembered),
        tuple(each for each in left_out if each.name not in names)[:16],
    )
