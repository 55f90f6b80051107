"""The record of tuning one shape."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Annotated

from pydantic import Field

from moetune._base.schema import Record
from moetune._formats.engine import down_name
from moetune._kernel.candidate import TRITON
from moetune._kernel.config import Config, ConfigByTokens, Settings
from moetune._kernel.setup import Backend, BaselineSource
from moetune._kernel.shape import Shape
from moetune._records.backend_comparison import BackendComparison, DefaultBackend
from moetune._records.config_checks import Count, Launchable, LaunchableDown, Microseconds
from moetune._records.lora_result import LoraResult
from moetune._records.table import Table

MAX_TABLES = 72


class Row(Record):
    """The outcome at one token count. Where nothing won, after is before."""

    tokens: Count
    before_us: Microseconds
    after_us: Microseconds
    floor_us: Annotated[float, Field(ge=0, le=1e9)] | None = None  # the roofline
    before: Launchable
    after: Launchable
    # The down projection's config, where it is no longer the engine's.
    down: LaunchableDown | None = None
    # The time of the user's candidate, where its config could run.
    candidate_us: Microseconds | None = None

    @property
    def won(self) -> bool:
        return self.after != self.before or self.down is not None

    @property
    def speedup(self) -> float:
        return self.before_us / self.after_us


class ShapeResult(Record):
    shape: Shape
    file: str
    fingerprint: str
    baseline: BaselineSource
    backend: Backend | None
    configs_tried: int
    # How many configs were dropped, by reason.
    dropped: dict[str, int]
    # Why the result may be worse than it could be. A result with warnings is not reused.
    warnings: Annotated[tuple[str, ...], Field(max_length=8)] = ()
    reused: bool = False
    rows: Annotated[tuple[Row, ...], Field(min_length=1)]
    # Whether the engine's heuristic won between the rows' token counts. Only release 0.2 sets it.
    won_between: bool = False
    # The file's content, by token count.
    configs: Annotated[dict[Count, Launchable], Field(min_length=1, max_length=1024)]
    # The `_down` file's content. It is empty where the engine reads none.
    down_configs: dict[Count, LaunchableDown] = Field(default_factory=dict, max_length=1024)
    lora: Annotated[tuple[LoraResult, ...], Field(max_length=16)] = ()
    standings: BackendComparison | None = None
    default: DefaultBackend | None = None
    # With a flag or the plugin. The table of the files alone follows from the fields above.
    tables: Annotated[tuple[Table, ...], Field(max_length=MAX_TABLES)] = ()

    @property
    def is_read(self) -> bool:
        """Whether the server's own backend is Triton, which always reads the files."""
        return self.backend is None or bool(self.backend.reads_files)

    @property
    def reads_any(self) -> bool:
        """Whether the server's own backend is known to read the files at some token counts."""
        return self.is_read or bool(self.backend and self.backend.reads_up_to)

    @property
    def schedule(self) -> ConfigByTokens:
        """The config that the engine takes from the files at each token count."""
        main, down = (
            ConfigByTokens.nearest({count: Config.from_settings(c) for count, c in table.items()})
            for table in (self.configs, self.down_configs)
        )
        return ConfigByTokens.of(
            (n, main.at(n).with_down(down.at(n) if self.down_configs else None))
            for n in sorted({*main.starts, *down.starts})
        )

    @property
    def config_files(self) -> dict[str, dict[int, Settings]]:
        """The files' contents, by name. They were timed together, so neither may be used alone."""
        down = {down_name(self.file): self.down_configs} if self.down_configs else {}
        return {self.file: self.configs} | down

    @property
    def won(self) -> bool:
        return self.won_between or any(row.won for row in self.rows)

    @property
    def stock_us(self) -> dict[int, float]:
        """The times of the server as it is, or nothing if its backend was not timed."""
        if self.is_read:
            return {row.tokens: row.before_us for row in self.rows}
        ratios = self.default.time_ratios if self.default else {}
        is_timed = all(row.tokens in ratios for row in self.rows)
        return {row.tokens: row.after_us * ratios[row.tokens] for row in self.rows if is_timed}

    def table(self, backend: str | None, *, plugin: bool = False) -> Table | None:
        """Return the table with this flag, and with the plugin if that is wanted and has won."""
        if backend == TRITON and (self.is_read or not (self.backend and self.backend.flag)):
            return self.table(None, plugin=plugin) if self.is_read else None
        own = [each for each in self.tables if each.backend == backend]
        found = [each for each in own if each.kernels and plugin]
        found += [each for each in own if not each.plugin]
        return found[0] if found else None if backend else self._files_alone()

    def _files_alone(self) -> Table:
        stock, up_to = self.stock_us, self.backend.reads_up_to if self.backend else 0
        read = {
            row.tokens: row.after_us for row in self.rows if self.is_read or row.tokens <= up_to
        }
        return Table.model_construct(speedups={n: us / read.get(n, us) for n, us in stock.items()})

    def as_reused(self) -> "ShapeResult":
        """Mark it as reused, and drop the comparison, which a fingerprint does not cover."""
        tables = tuple(each for each in self.tables if each.backend in (None, TRITON))
        return self.model_copy(update={"reused": True, "standings": None, "tables": tables})


def mean_speedup(rows: Iterable[Row]) -> float:
    return geometric_mean(row.speedup for row in rows)
