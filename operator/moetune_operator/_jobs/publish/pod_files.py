"""Compares what a job's pods were given with what new ones would get. It has no side effects."""

from collections.abc import Sequence

from moetune._kernel.candidate import TRITON
from moetune._records.verdict import Gain
from moetune_operator._injection.inject import (
    Choice,
    Files,
    backend_for,
    choose_mounts,
    files_of,
    files_read,
    mount_for,
)
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.publish.setups import Setups, entries_of, gpu_prefix
from moetune_operator._resource.names import BACKEND_KEY, is_plugin_key
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import Pods
from moetune_operator._runtime.actions import one_line

_SHARED_NAME = (
    "Several GPU types read {}, so only a pod with the nodeSelector of one device gets that file."
)


class PodFiles:
    def __init__(
        self, draft: Draft, devices: Sequence[Device], published: Sequence[Run], setups: Setups
    ) -> None:
        self._seen, self._job, self._runs = draft.seen, draft.job.name, draft.runs
        self._devices, self._published, self._setups = devices, published, setups
        self.status, self.pods = draft.status, [pod for pod in draft.seen.serving_pods if pod.node]
        self._gains: dict[object, Gain | None] = {}
        self._choices: dict[int, Choice] = {}

    def gain_of(self, pod: ServingPod) -> Gain | None:
        """Return the set-up that a pod was given for its node's GPU type, of whichever run."""
        own = self.own(pod, pod.files)
        if own and (key := (*own.items(), *self.devices_of(pod))) not in self._gains:
            kind = own.get(BACKEND_KEY), any(map(is_plugin_key, own))
            found = (
                gain
                for run in self._runs
                if run.device in self.devices_of(pod) and any(map(pod.runs, run.images))
                for gain in self._setups.of(run).gains
                if (gain.setup.backend, bool(gain.setup.kernels)) == kind
                and entries_of(run, gain.setup).issuperset(map("=".join, own.items()))
            )
            self._gains[key] = next(found, None)
        return self._gains[key] if own else None

    def count(self) -> Pods:
        lacking = sum(map(self.lacks_files, self.pods))
        return Pods(labelled=len(self.pods), without_current_files=lacking)

    def lacks_files(self, pod: ServingPod) -> bool:
        """Return whether the pod runs without the current set-up, for whatever reason.

        Files count neither way unless it is known to gain from them.
        """
        if not self.status.mounts:
            return bool(pod.files)
        wanted: Files = {}
        for container in pod.facts.containers:
            if mount := mount_for(container.image, self.status):
                backend, _ = backend_for(pod.facts, container, mount, pod.group)
                read = {f.key: f.digest for f in files_read(pod.facts, container, mount, backend)}
                gains = backend or any(map(is_plugin_key, read)) or self._gains_from_files(pod)
                wanted |= read if gains else {}
                wanted |= {BACKEND_KEY: backend} if backend else {}
        mounts = pod.mounts(self.status)
        unread = files_of(mounts).keys() - wanted.keys()
        has = {key: value for key, value in pod.files.items() if key not in unread}
        return not (mounts and self._gpus(pod)) or self.own(pod, has) != self.own(pod, wanted)

    def _gains_from_files(self, pod: ServingPod) -> bool:
        """Return whether it is established that the pod, with the backend that it has, gains."""
        server, runs = pod.serving.server, self.runs_for(pod)
        own = server.args and server.args.moe_backend
        if not runs or own == TRITON or server.has_lora:
            return True
        result, helps = runs[0].result, self._setups.of(runs[0]).files_help
        is_as_tuned = own in (None, result.options.moe_backend)
        if is_as_tuned and any(each.backend and each.backend.reads_up_to for each in result.shapes):
            return helps
        has_looked = bool(pod.log and pod.log.wanted)
        return has_looked or (is_as_tuned and helps)

    def choice(self, pod: ServingPod) -> Choice:
        """Return what the webhook would give a new pod in its place."""
        if (key := id(pod)) not in self._choices:
            self._choices[key] = choose_mounts(pod.facts, self._job, self.status, pod.group)
        return self._choices[key]

    def own(self, pod: ServingPod, files: Files) -> Files:
        """Return those of the files that count on the pod's node, and any backend."""
        prefixes = (*self._gpus(pod), BACKEND_KEY)
        return {key: value for key, value in files.items() if key.startswith(prefixes)}

    def runs_for(self, pod: ServingPod) -> list[Run]:
        """Return the published runs of a pod's image, those of its own GPU type first."""
        images, devices = {each.images[0] for each in pod.mounts(self.status)}, self.devices_of(pod)
        runs = (run for run in self._published if run.images[0] in images)
        return sorted(runs, key=lambda run: run.device not in devices)

    def why_no_gain(self) -> tuple[str, str] | None:
        """Return a reason and a message, if pods do not get what was found for them."""
        if name := self._withheld_file():
            return "SharedFileName", _SHARED_NAME.format(name)
        givers = {pod.given_by if self.lacks_files(pod) else None for pod in self.pods}
        if givers and not givers & {None, self._job}:
            return "NotApplied", f"Its pods have the files of the job {min(map(str, givers))}."
        choices = [(pod, self.choice(pod)) for pod in self.pods]
        if not choices or any(self.own(pod, choice.files) for pod, choice in choices):
            return None
        why = next(
            (w.partition(": ")[2] for _, c in choices for w in c.warnings), "none is for its GPU."
        )
        return "NotApplied", one_line(f"No pod gets the files: {why}")

    def _withheld_file(self) -> str | None:
        """Return the name of a file that pods do not get, because GPU types share that name."""
        pods, mounts = self.pods, self.status.mounts[:1]
        if not pods:
            return next((f.name for m in mounts for f in m.files if f.node_selectors), None)
        withheld = (
            file.name
            for pod in pods
            for mount in pod.mounts(self.status)
            for file in mount.files
            if file.key.startswith(self._gpus(pod)) and not pod.facts.lands_on(file.node_selectors)
        )
        return next(withheld, None)

    def devices_of(self, pod: ServingPod) -> set[str]:
        """Return the names of the devices that the pod's node matches."""
        node = self._seen.nodes.get(pod.node)
        return {device.name for device in self._devices if node and node.matches(device)}

    def _gpus(self, pod: ServingPod) -> tuple[str, ...]:
        """Return the key prefixes of the pod's files. On an unknown GPU, all files count."""
        if not (names := self.devices_of(pod)):
            return ("",)
        return tuple({gpu_prefix(run) for run in self._runs if run.device in names})
