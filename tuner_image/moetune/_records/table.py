"""Records what serves each token count of one shape, and how fast that is."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, StrictInt

from moetune._base.schema import Record
from moetune._formats import vllm_decode
from moetune._kernel.setup import Environment
from moetune._plugin import table as plugin_file
from moetune._records.backend_comparison import Reason
from moetune._records.config_checks import Count
from moetune._records.options import BackendName

FORMAT_1_SOURCE = "0.2.0"  # in place of a digest, which format 1 did not record
MAX_RANGES = 256
# The plugin checks what it is to launch. These bounds hold for any kernel of any release.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_. ]{1,64}$")]
_Size = Annotated[StrictInt, Field(ge=0, le=2**17)]
_Names = Annotated[tuple[Name, ...], Field(max_length=16)]


class Range(Record):
    first: Count
    last: Count
    kernel: Name
    parameters: Annotated[dict[Name, _Size], Field(max_length=32)]


class PluginTable(Record):
    """The token counts that the plugin takes from a backend."""

    source: Name  # a digest of the plugin's source
    tried: _Names  # the kernels that were asked for
    # The layer and the backend, as the plugin knows them.
    layer: dict[Name, bool | _Size | Name] = Field(default_factory=dict, max_length=16)
    experts_class: Reason = ""
    ranges: Annotated[tuple[Range, ...], Field(max_length=MAX_RANGES)] = ()
    problem: Reason = ""  # why no kernel could be tried

    def for_plugin(self, environment: Environment) -> plugin_file.Table:
        layer = plugin_file.Layer(**self.layer)  # type: ignore[arg-type]
        versions = environment.engine_version, environment.triton_version
        ranges = tuple(plugin_file.Range(**dict(each)) for each in self.ranges)
        return plugin_file.Table(
            environment.device_name, layer, self.experts_class, *versions, ranges
        )

    def file(self, environment: Environment) -> Mapping[str, str]:
        """Return the text of the plugin's file by its name, or nothing if no kernel won."""
        if not self.ranges:
            return {}
        table = self.for_plugin(environment)
        form = vllm_decode if self.source == FORMAT_1_SOURCE else plugin_file
        return {form.file_name(table): form.file_text(table)}


class Table(Record):
    """One way to run a shape, timed beside the server as it is."""

    backend: BackendName | None = None  # the --moe-backend that it adds
    plugin: PluginTable | None = None
    # By token count. It is empty if the server's own backend could not be timed.
    speedups: dict[Count, Annotated[float, Field(ge=1e-4, le=1e4)]] = Field(
        default_factory=dict, max_length=64
    )

    @property
    def kernels(self) -> tuple[str, ...]:
        """The plugin's kernels that serve some token count."""
        return tuple(dict.fromkeys(r.kernel for r in (self.plugin.ranges if self.plugin else ())))
