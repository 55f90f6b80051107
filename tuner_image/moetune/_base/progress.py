"""How far a tuning has come."""

from collections.abc import Callable

from moetune._base.schema import Record


class Progress(Record):
    percent: int
    text: str


Listener = Callable[[Progress], None]
