"""Finds the condition Effective: whether the job's servers run faster than without it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from moetune._records import gain
from moetune._records.result import Result, backend_warning, untested_version
from moetune_operator._jobs.setups import OFF, Setups
from moetune_operator._resource.status import ServerStatus, Truth
from moetune_operator._runtime.actions import one_line

Finding = tuple[Truth, str, str]  # a condition's status, reason and message
_BAD_STATES = {"Differs": "ServerDiffers", "Ignored": "BackendIgnoresFiles"}


def effective(
    results: Mapping[str, Result], servers: Sequence[ServerStatus], setups: Setups
) -> Finding:
    """`results` are by device, and `servers` have the worst first."""
    for server in servers[:1]:
        if reason := _BAD_STATES.get(server.state):
            return "False", reason, one_line(f"{server.workload}: {server.reason}")
    if not results:
        return "Unknown", "NotTuned", "No device is tuned yet."
    if not setups.apply.files:
        return "False", "NotApplied", f"No pod is changed, since {OFF}."
    if any(result.replay for result in results.values()):
        return "Unknown", "Replay", "Replayed from a recording, not measured."
    # Servers that pin the Triton backend read the files, whatever the default is.
    all_read = servers and all(each.state in ("Mounted", "Confirmed") for each in servers)
    if finding := (None if all_read else _ignored(results, setups)) or _unused(results, setups):
        return finding
    counts = Counter[str]()
    for server in servers:
        counts[server.state] += server.pods
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    later = "Labelled pods get the tuned files when they next start."
    return "True", "Faster", f"The tuned set-up is faster. Pods: {states}." if servers else later


def _ignored(results: Mapping[str, Result], setups: Setups) -> Finding | None:
    for name, result in results.items():
        for part in () if setups.backend(result) else result.shapes:
            if (
                (part.won or (part.decode and part.decode.table))
                and part.backend
                and (warning := backend_warning(part.backend, result.engine))
            ):
                truth: Truth = "Unknown" if part.backend.reads_files is None else "False"
                return truth, "BackendIgnoresFiles", one_line(f"{name}: {warning}")
    return None


def _unused(results: Mapping[str, Result], setups: Setups) -> Finding | None:
    if any(map(setups.gives_anything, results.values())):
        return None
    if first := next((each for each in results.values() if each.won), None):
        best = max(first.shapes, key=lambda part: part.won)
        only_decode = first.has_decode and not best.won
        why = setups.why_no_plugin(first) if only_decode else setups.why_no_files(first, best)
        return "False", "NotApplied", f"Nothing is mounted, since {why}."
    title = next(iter(results.values())).engine.title
    return "False", "NothingWon", f"Nothing beat {title}'s own choice, so nothing is mounted."


def headline(results: Mapping[str, Result], finding: Finding, setups: Setups) -> str:
    """Return the message of a job or device that is tuned."""
    notes = []
    for name, whole in results.items():
        result = setups.as_served(whole)
        found, why = gain.gain_of(result), setups.why_no_flag(result)
        if found is None or found.backend or not all(part.is_read for part in result.shapes):
            notes.append(f"{name}: {gain.headline(result)}")
        notes += [f"The flag is not added, since {why}."] if why else []
        if setups.apply.decode_kernel and (why := setups.why_no_plugin(whole)):
            notes.append(f"The decode kernel is not used, since {why}.")
        notes += [f"{name}: {text}"] if (text := gain.recommendation(result)) else []
    warnings = (warning for result in results.values() for warning in result.warnings)
    untested = filter(None, map(untested_version, results.values()))
    plans = (result.planning.note for result in results.values() if result.planning)
    return joined(finding[2], *warnings, *notes, *untested, *plans)


def joined(*sentences: str) -> str:
    return one_line(" ".join(dict.fromkeys(sentences)))
