"""Saves what a tuning has found so far, so that a killed one can resume."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from pydantic import PositiveFloat, ValidationError, model_validator

from moetune._base.errors import MoetuneError
from moetune._base.files import read_bytes, write_text
from moetune._base.schema import Record
from moetune._kernel.candidate import Candidate
from moetune._records.migration import from_format_1, is_format_1
from moetune._records.shape_result import ShapeResult
from moetune._search.timings import Timings


class CheckpointStore(Protocol):
    def read(self) -> str: ...

    def write(self, text: str) -> None: ...


class CheckpointFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "checkpoint.json"

    def read(self) -> str:
        with suppress(MoetuneError):
            return read_bytes(self._path).decode(errors="replace")
        return ""

    def write(self, text: str) -> None:
        write_text(self._path, text)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


class Checkpoint(Record):
    """A tuning's progress. Each entry is used only where its fingerprint matches."""

    format_version: Literal[2] = 2
    finished: tuple[ShapeResult, ...] = ()
    # The search that is under way.
    fingerprint: str = ""
    times: tuple[tuple[Candidate, dict[int, PositiveFloat]], ...] = ()
    dropped: tuple[tuple[Candidate, str], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _of_any_format(cls, data: Any) -> Any:
        return from_format_1(data)[0] if is_format_1(data) else data

    @classmethod
    def read(cls, checkpoint_store: CheckpointStore | None) -> Self:
        with suppress(ValidationError):  # A damaged one costs only the time that it would save.
            return cls.from_json(checkpoint_store.read() if checkpoint_store else "{}")
        return cls()

    def with_finished(self, shape_result: ShapeResult) -> "Checkpoint":
        others = (each for each in self.finished if each.fingerprint != shape_result.fingerprint)
        return Checkpoint(finished=(*others, shape_result))

    def searching(self, fingerprint: str, timings: Timings[Any]) -> "Checkpoint":
        times: dict[Candidate, dict[int, float]] = {}
        for tokens, timed in timings.times.items():
            for config, us in timed.items():
                times.setdefault(config, {})[tokens] = round(us, 2)
        return Checkpoint(
            finished=self.finished,
            fingerprint=fingerprint,
            times=tuple(times.items()),
            dropped=tuple(timings.dropped.items()),
        )

    def timings(self, fingerprint: str, tokens: tuple[int, ...]) -> Timings[Any]:
        saved = self if fingerprint == self.fingerprint else Checkpoint()
        times = {n: {config: us[n] for config, us in saved.times if n in us} for n in tokens}
        return Timings(times, dict(saved.dropped))
