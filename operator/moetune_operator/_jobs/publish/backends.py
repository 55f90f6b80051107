"""Finds the pods that may get a backend's flag or the plugin: those for which it was proven."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from moetune._records.result import Setup
from moetune._records.verdict import Gain, Verdict
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.setups import Setups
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
        if run.servers and (backend := _flag(setups.of(run).winner)):
            by_backend.setdefault(backend, []).append(run)
    found = []
    for name, own in sorted(by_backend.items()):
        alone = all(_flag(setups.of(run).best(plugin=False)) == name for run in own)
        needs = {"needs_plugin": None if alone else True}
        found.append(_mounted(name, own, cluster).model_copy(update=needs))
    return tuple(found) or None


def plugin_setups(verdict: Verdict) -> list[Setup]:
    """Return those winners that have the plugin, of pods that can take a flag and of others."""
    winners = (each for each in (verdict.winner, verdict.best(flag=False)) if each)
    return list(dict.fromkeys(each.setup for each in winners if each.setup.kernels))


def mounted_plugin(runs: Iterable[Run], setups: Setups) -> MountedPlugin | None:
    """On a GPU type that has not proven it, the plugin finds no table and does nothing."""
    if not (own := [run for run in runs if plugin_setups(setups.of(run))]):
        return None
    settings = setups.settings
    return MountedPlugin(
        image=settings.plugin_image,
        pull_policy=settings.tuner_pull_policy,
        pull_secrets=tuple(each["name"] for each in settings.tuner_pull_secrets),
        site_packages=plugin_setups(setups.of(own[0]))[0].verifications[0].site_packages,
        servers=_servers_of(own),
    )


def _flag(gain: Gain | None) -> str | None:
    return gain.setup.backend if gain else None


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
