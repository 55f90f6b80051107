"""The third step of a decision: finds what pods may be given."""

from dataclasses import replace

from moetune._base.schema import digest
from moetune_operator._injection.init_containers import LOCKED_DOWN
from moetune_operator._jobs.client import TRIAL
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.probe import try_plugin
from moetune_operator._jobs.observe.traffic import data_ranks, traffic_of, traffic_status
from moetune_operator._jobs.observe.withdrawals import Withdrawal
from moetune_operator._jobs.publish.backends import mounted_plugin
from moetune_operator._jobs.publish.setups import Setups, entries_of
from moetune_operator._kube.workloads import as_created, templates
from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import TrafficStatus
from moetune_operator._runtime.actions import one_line

_MAX_TRIED = 16  # workloads of one job
_RESTRICTED = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}} | LOCKED_DOWN


def find_setups(draft: Draft) -> Setups:
    spec, tuned_for = draft.spec, draft.status.tuned_for
    traffic = traffic_status(spec, draft.seen.traffic, draft.job.status.traffic, tuned_for)
    draft.update(traffic=None if traffic == TrafficStatus(kind="mixed") else traffic)
    weights, tags = traffic_of(traffic, data_ranks(spec, tuned_for)), draft.status.tags or ()
    is_tune_mode, policy = draft.job.mode == "Tune", draft.job.policy
    why = f"the policy {policy} is in Tune mode" if is_tune_mode else "apply.files is false"
    why_off = "" if spec.apply.files else why
    setups = Setups(spec.apply, weights, draft.settings, _withdrawals(draft), tags, why_off)
    draft.update(plugin_refused=(refused := _why_plugin_is_refused(draft, setups)))
    return replace(setups, plugin_refused=refused) if refused else setups


def _withdrawals(draft: Draft) -> dict[str, Withdrawal]:
    """Return the namespace's withdrawals. One that is only in the status is recorded first."""
    known, rollout, retune = dict(draft.client.withdrawals), draft.status.rollout, draft.spec.retune
    if not (rollout and (parts := rollout.withdrawn)):
        return known
    runs = [r for r in draft.runs if any(entries_of(r, s) & set(parts) for s in r.result.setups)]
    name = f"moetune-withdrawn-{digest(parts, retune, [run.id for run in runs], length=10)}"
    if name in known:
        draft.update(rollout=rollout.model_copy(update={"withdrawn": (), "settings": None}))
        return known
    new = Withdrawal(
        reason=(rollout.stopped or "").partition(". ")[0],
        created=draft.seen.now,
        parts=parts,
        images=tuple(sorted({image for run in runs for image in run.images})),
        layers=tuple(sorted({part.file for run in runs for part in run.result.shapes})),
        retune=retune,
    )
    draft.plan.add(f"record {name}", draft.client.withdraw, name, new)
    return known | {name: new}


def _why_plugin_is_refused(draft: Draft, setups: Setups) -> str | None:
    """Have a pod of each workload tried with the plugin. If one is refused, none gets it."""
    if not (draft.spec.apply.plugin and (plugin := mounted_plugin(draft.runs, setups))):
        return None
    servers, seen = {server for run in draft.runs for server in run.servers}, draft.seen
    pods = {pod.owner: pod.name for pod in seen.serving_pods if pod.serving.set_up in servers}
    before, rollout = draft.status.plugin_refused, draft.status.rollout
    if not (pods or draft.spec.workload_ref) and (before or (rollout and rollout.restarting)):
        return before  # A plain pod says less than the server's last one did.
    api, namespace = draft.client.api, draft.job.namespace
    for name in sorted(pods.values())[:_MAX_TRIED] or [""]:
        key = f"{TRIAL}the plugin in {name or 'a pod'}"
        if error := draft.plan.ask(key, try_plugin, api, namespace, name, _stand_in(draft), plugin):
            return one_line(f"a pod with it is refused: {error.rstrip('.')}")
    return None


def _stand_in(draft: Draft) -> Manifest:
    """Return a pod of the followed workload, or else a plain one of the engine's image."""
    reference = draft.spec.workload_ref
    if reference and isinstance(body := draft.client.read(reference.kind, reference.name), dict):
        for template in templates(body).values():
            return template | {"spec": as_created(template["spec"], body)}
    server = {"name": "server", "image": draft.spec.engine.image, "securityContext": _RESTRICTED}
    return {"spec": {"containers": [server]}}
