"""Finds the condition Effective: whether the job's servers run faster than without it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from moetune._records import gain
from moetune._records.result import Result, untested_version
from moetune_operator._jobs.publish.setups import NO_FLAG, OFF, Setups
from moetune_operator._resource.status import ServerStatus, Truth
from moetune_operator._runtime.actions import MAX_LINE, one_line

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
        is_served = setups.backend(result) or setups.helps_own_backend(result)
        for part in () if is_served else result.shapes:
            if part.backend and (part.won or (part.decode and part.decode.table)):
                is_unsure = part.backend.reads_files is None and not part.backend.reads_up_to
                truth: Truth = "Unknown" if is_unsure else "False"
                return truth, "BackendIgnoresFiles", joined(_verdict(name, result, setups))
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


def headline(
    results: Mapping[str, Result], finding: Finding, setups: Setups, first: str = ""
) -> str:
    """Return the message of a job or device that is tuned."""
    verdicts, notes = [], []
    for name, whole in results.items():
        result = setups.as_served(whole)
        found, withheld = gain.gain_of(result), setups.why_withheld(result)
        if found is None or found.backend or not all(part.is_read for part in result.shapes):
            verdicts.append(_verdict(name, whole, setups))
        why = setups.why_no_plugin(whole) if setups.apply.decode_kernel else None
        notes += [f"The decode kernel is not used, since {why}."] if why and why != withheld else []
        # A verdict that names a backend leaves nothing to recommend.
        if not (found and found.backend) and (text := gain.recommendation(result)):
            notes.append(f"{name}: {text}")
    warnings = (warning for result in results.values() for warning in result.warnings)
    untested = filter(None, map(untested_version, results.values()))
    plans = (result.planning.note for result in results.values() if result.planning)
    return joined(first, finding[2], *verdicts, *warnings, *notes, *untested, *plans)


def _verdict(device: str, whole: Result, setups: Setups) -> str:
    """Say what a device's servers gain, and then the one thing that the user can do about it."""
    result = setups.as_served(whole)
    found, withheld = gain.gain_of(result), setups.why_withheld(result)
    why = (found and found.harm) or withheld
    cure = " Set it to true, and moetune verifies and adds the flag." * (why == NO_FLAG)
    return f"{device}: {gain.headline(result, why)}{cure}"


def joined(*sentences: str) -> str:
    """Join as many of these as a status has room for. Only the first is ever cut short."""
    first, *others = dict.fromkeys(filter(None, map(one_line, sentences))) or [""]
    for each in others:
        first += f" {each}" if len(first) + len(each) < MAX_LINE else ""
    return first
