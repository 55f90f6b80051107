"""Finds the pods that may get a backend's flag or the plugin: those for which it was proven."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.setups import Setups, site_packages
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import MountedBackend, MountedPlugin
from moetune_operator._servers.placement import Placement

_MAX_PLACEMENTS = 32


@dataclass(frozen=True)
class Cluster:
    devices: Sequence[Device] = ()  # the job's
    nodes: Sequence[Node] = ()
    placements: Sequence[Placement] = ()  # of its servers

    def stays_on(self, placement: Placement, names: Collection[str]) -> bool:
        """Return whether a pod can land only on the GPUs of these devices."""
        own = [device for device in self.devices if device.name in names]
        gpus = [node for node in self.nodes if node.resource or node.gpu_type]
        # A pool that is scaled to zero has only its device's selector.
        empty = (each for each in self.devices if not any(node.matches(each) for node in gpus))
        return all(any(map(node.matches, own)) for node in gpus if placement.fits(node)) and all(
            each in own for each in empty if placement.allows(each.node_selector)
        )


def mounted_backends(
    runs: Iterable[Run], setups: Setups, cluster: Cluster
) -> tuple[MountedBackend, ...] | None:
    """`runs` are the served ones of one image."""
    by_backend: dict[str, list[Run]] = {}
    for run in runs:
        if run.servers and (backend := setups.backend(run.result)):
            by_backend.setdefault(backend, []).append(run)
    found = []
    for name, own in sorted(by_backend.items()):
        alone = all(setups.backend(run.result.without_decode()) == name for run in own)
        needs = {"needs_plugin": None if alone else True}
        found.append(_mounted(name, own, cluster).model_copy(update=needs))
    return tuple(found) or None


def mounted_plugin(runs: Iterable[Run], setups: Setups) -> MountedPlugin | None:
    """On a GPU type that has not proven it, the plugin finds no file and does nothing."""
    if not (setups.plugin and (own := [r for r in runs if not setups.why_no_plugin(r.result)])):
        return None
    proven = {"servers": _servers_of(own), "site_packages": site_packages(own[0].result)}
    return setups.plugin.model_copy(update=proven)


def _servers_of(runs: Sequence[Run]) -> tuple[str, ...]:
    return tuple(sorted(set.intersection(*(set(run.servers) for run in runs))))


def _mounted(backend: str, runs: Sequence[Run], cluster: Cluster) -> MountedBackend:
    names, servers = {run.device for run in runs}, _servers_of(runs)
    if cluster.stays_on(Placement(), names):
        return MountedBackend(name=backend, servers=servers)
    placements = {each.identity for each in cluster.placements if cluster.stays_on(each, names)}
    return MountedBackend(
        name=backend,
        servers=servers,
        node_selectors=tuple(each.node_selector for each in cluster.devices if each.name in names),
        placements=tuple(sorted(placements))[:_MAX_PLACEMENTS],
    )
