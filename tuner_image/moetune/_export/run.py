"""Chooses among the results, and writes all of their files or none."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._base.files import prepare_folder, write_text
from moetune._export.targets import Target, delivery, locate
from moetune._formats.engines import describe
from moetune._kernel.setup import Environment
from moetune._records.result import Result

_LISTED = 8


def export(
    results: Sequence[Result],
    target: Target,
    folder: Path | None = None,
    *,
    run: str | None = None,
    device_name: str | None = None,
    force: bool = False,
) -> list[str]:
    """Export the results, and return the lines to show the user."""
    results = _chosen(results, target, run, device_name)
    folder, installed = locate(target, folder)
    results = _fitting(results, target, installed, force=force)
    files: dict[Path, str | None] = {}
    notes = [f"Run {r.run}: {describe(r.environment)}" + " (replay)" * r.replay for r in results]
    for result in results:
        delivered, remarks = delivery(target, result, folder)
        notes += remarks
        for name, text in delivered.items():
            if files.setdefault(folder / name, text) != text:
                raise MoetuneError(
                    f"Several runs have {name}. Choose one with --run: {_listed(results)}."
                )
    if not any(files.values()):
        return [*notes, "Nothing beat the engine's own choice, so nothing is written."]
    return [*dict.fromkeys(notes), *_write(files, force=force)]


def _chosen(
    results: Sequence[Result], target: Target, run: str | None, device_name: str | None
) -> list[Result]:
    chosen = [each for each in results if each.run.startswith((run or "").strip().lower())]
    if not chosen:
        raise MoetuneError(f"There is no run {str(run)[:40]}, only {_listed(results)}.")
    if device_name is not None:
        results = chosen
        chosen = [r for r in results if _plain(r.environment.device_name) == _plain(device_name)]
        if not chosen:
            raise MoetuneError(
                f"No run is of {device_name[:100]}, and a result is never filed under another "
                f"device. There is {_listed(results)}."
            )
    if not (chosen := [result for result in chosen if result.engine in target.engines]):
        titles = " or ".join(engine.title for engine in target.engines)
        raise MoetuneError(
            f"--to {target} takes results of {titles} only, since another "
            "engine's file can give wrong numbers."
        )
    return chosen


def _fitting(
    results: Sequence[Result], target: Target, installed: Environment | None, *, force: bool
) -> Sequence[Result]:
    """Return the results that were measured on this very engine. With `force`, any will do."""
    measured = [each for each in results if target is Target.MODEL or not each.replay]
    if not (measured or force):
        raise MoetuneError("The result is a replay, not a measurement. --force exports it anyway.")
    fitting = [
        each
        for each in measured
        if installed is None or replace(each.environment, device_name="") == installed
    ]
    if installed and not (fitting or force):
        raise MoetuneError(
            f"The result is of {describe(measured[0].environment)}, but here is another build: "
            f"{installed.engine_version} with Triton {installed.triton_version}. "
            "Another version's file can crash a server. --force exports it anyway."
        )
    return fitting or measured or results


def _write(files: Mapping[Path, str | None], *, force: bool) -> list[str]:
    due = {path: text for path, text in files.items() if not _has(path, text)}
    if (taken := [path for path in due if path.exists() or path.is_symlink()]) and not force:
        more = f" and {len(taken) - 1} more" if len(taken) > 1 else ""
        raise MoetuneError(
            f"{taken[0]}{more} would be replaced, so nothing was written. "
            "--force does it, and keeps a copy."
        )
    for parent in {path.parent for path in due}:
        prepare_folder(parent)
    lines = [f"Unchanged: {path}" for path, text in files.items() if text and path not in due]
    for path in taken:
        lines.append(f"Kept the earlier file as {_set_aside(path)}")
    for path, text in due.items():
        if text is not None:
            write_text(path, text)
            lines.append(f"Wrote {path}")
    return lines


def _has(path: Path, text: str | None) -> bool:
    with suppress(OSError):
        return text is not None and path.read_bytes() == text.encode()
    return False


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{n or ''}") for n in count())
    spare = next(name for name in names if not name.exists())
    try:
        return path.rename(spare)
    except OSError as error:
        raise MoetuneError(f"Cannot move {path} aside: {error.strerror}.") from None


def _plain(device_name: str) -> str:
    """Normalise a GPU's name, as nvidia-smi, a file's name or a node's label gives it."""
    return re.sub(r"[-_\s]+", " ", device_name).strip().casefold()


def _listed(results: Sequence[Result]) -> str:
    names = [
        f"{r.run} ({r.environment.device_name}, {r.engine.title} {r.environment.engine_version}, "
        f"{r.created:%Y-%m-%d})"
        for r in results[:_LISTED]
    ]
    return ", ".join(names) + (f" and {len(results) - _LISTED} more" * (len(results) > _LISTED))
