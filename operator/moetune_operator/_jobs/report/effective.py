"""Finds the condition Effective: whether the job's servers run faster than without it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from moetune._records import headline as words
from moetune._records.result import untested_version
from moetune._records.verdict import Verdict
from moetune_operator._jobs.publish.setups import NO_FLAG, NO_PLUGIN
from moetune_operator._resource.spec import Apply
from moetune_operator._resource.status import ServerStatus, Truth
from moetune_operator._runtime.actions import MAX_LINE, one_line

Finding = tuple[Truth, str, str]  # a condition's status, reason and message
_BAD_STATES = {"Differs": "ServerDiffers", "Ignored": "BackendIgnoresFiles"}
_CURES = {
    NO_FLAG: " Set it to true, and moetune verifies and adds the flag.",
    NO_PLUGIN: " Set it to true, and moetune verifies and brings the plugin.",
}


def effective(
    verdicts: Mapping[str, Verdict], servers: Sequence[ServerStatus], why_off: str
) -> Finding:
    """`verdicts` are by device, and `servers` have the worst first."""
    for server in servers[:1]:
        if reason := _BAD_STATES.get(server.state):
            return "False", reason, one_line(f"{server.workload}: {server.reason}")
    if not verdicts:
        earlier = sum(each.pods for each in servers if each.setup)
        kept = f"The new tuning has no result yet. Pods with an earlier set-up: {earlier}."
        return "Unknown", "NotTuned", kept if earlier else "No device is tuned yet."
    if why_off:
        return "False", "NotApplied", f"No pod is changed, since {why_off}."
    if any(each.result.replay for each in verdicts.values()):
        return "Unknown", "Replay", "Replayed from a recording, not measured."
    # Servers that pin the Triton backend read the files, whatever the default is.
    all_read = servers and all(each.state in ("Mounted", "Confirmed") for each in servers)
    if finding := (None if all_read else _ignored(verdicts)) or _unused(list(verdicts.values())):
        return finding
    counts = Counter[str]()
    for server in servers:
        counts[server.state] += server.pods
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    later = "Labelled pods get the tuned files when they next start."
    return "True", "Faster", f"The tuned set-up is faster. Pods: {states}." if servers else later


def _ignored(verdicts: Mapping[str, Verdict]) -> Finding | None:
    for name, verdict in verdicts.items():
        is_served = verdict.files_help or verdict.winner not in (None, verdict.files_alone)
        if verdict.result.won and not is_served:
            backends = filter(None, (part.backend for part in verdict.result.shapes))
            is_unsure = any(each.reads_files is None and not each.reads_up_to for each in backends)
            truth: Truth = "Unknown" if is_unsure else "False"
            return truth, "BackendIgnoresFiles", joined(_sentence(name, verdict))
    return None


def _unused(verdicts: Sequence[Verdict]) -> Finding | None:
    if any(each.winner for each in verdicts):
        return None
    if first := next((each for each in verdicts if each.result.won), None):
        return "False", "NotApplied", f"Nothing is mounted, since {first.gains[0].obstacle}."
    title = verdicts[0].result.engine.title
    return "False", "NothingWon", f"Nothing beat {title}'s own choice, so nothing is mounted."


def headline(
    verdicts: Mapping[str, Verdict], finding: Finding, apply: Apply, first: str = ""
) -> str:
    """Return the message of a job or device that is tuned."""
    sentences, notes = [], []
    for name, verdict in verdicts.items():
        best, result = verdict.gains[0], verdict.result
        if best is not verdict.files_alone or not all(part.is_read for part in result.shapes):
            sentences.append(_sentence(name, verdict))
        if apply.plugin and not best.setup.kernels and (why := why_no_plugin(verdict)):
            notes.append(f"The plugin is not used, since {why}.")
        # A verdict that names a backend or the plugin leaves nothing to recommend.
        if best is verdict.files_alone and (text := words.recommendation(verdict)):
            notes.append(f"{name}: {text}")
    results = [each.result for each in verdicts.values()]
    warnings = (warning for result in results for warning in result.warnings)
    untested = filter(None, map(untested_version, results))
    plans = (result.planning.note for result in results if result.planning)
    return joined(first, finding[2], *sentences, *warnings, *notes, *untested, *plans)


def why_no_plugin(verdict: Verdict) -> str | None:
    if gain := verdict.with_plugin:
        return verdict.reason(gain)
    tried = [t.plugin for part in verdict.result.shapes for t in part.tables if t.plugin]
    lost = "its kernels did not win" if tried else "this run did not try it"
    lost = lost if verdict.is_known else "the server's own backend was not timed"
    return next((each.problem.rstrip(".") for each in tried if each.problem), lost)


def _sentence(device: str, verdict: Verdict) -> str:
    """Say what a device's servers gain, and then the one thing that the user can do about it."""
    best = verdict.gains[0]
    cure = _CURES.get(best.obstacle or "", "") if best.layer > 1 else ""
    return f"{device}: {words.headline(verdict, cure)}"


def joined(*sentences: str) -> str:
    """Join as many of these as a status has room for. Only the first is ever cut short."""
    first, *others = dict.fromkeys(filter(None, map(one_line, sentences))) or [""]
    for each in others:
        first += f" {each}" if len(first) + len(each) < MAX_LINE else ""
    return first
