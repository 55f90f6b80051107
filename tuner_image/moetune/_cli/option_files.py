"""Reads the options that users give as files."""

from pathlib import Path
from typing import Any

from moetune._base.errors import MoetuneError
from moetune._base.files import read_bytes, read_json_or_yaml
from moetune._base.schema import explained
from moetune._formats.arguments import Role
from moetune._formats.engines import EngineName
from moetune._kernel.config import Settings
from moetune._planning.server_args import ServerArgs
from moetune._records.candidate import candidate_of
from moetune._records.search_space import SearchSpace
from moetune._records.traffic import PRESETS, Traffic


def read_search_space(path: Path) -> SearchSpace:
    """Read a list of configs or the values for each key, bare or under `configs` or `values`."""
    data = read_json_or_yaml(path)
    if isinstance(data, list):
        data = {"configs": data}
    elif isinstance(data, dict):
        wrapped = {str(key).lower(): value for key, value in data.items()}
        data = wrapped if wrapped and wrapped.keys() <= {"configs", "values"} else {"values": data}
    else:
        raise MoetuneError(f"{path} holds neither a list of configs nor values for each key.")
    with explained(f"Bad search space in {path}:"):
        return SearchSpace.model_validate(data)


def read_candidate(path: Path) -> dict[int, Settings]:
    try:
        return candidate_of(read_json_or_yaml(path))
    except ValueError as error:
        raise MoetuneError(f"{path} is no config file: {error}.") from None


def read_traffic(text: str | None, data_ranks: int, args: ServerArgs | None = None) -> Traffic:
    """Read --traffic, which is a kind of traffic or the path of a server's saved /metrics page."""
    args = (args or ServerArgs(EngineName.VLLM)).with_values({Role.DATA: data_ranks})
    text = text or args.phase or "mixed"
    if kind := next((each for each in PRESETS if each == text.strip().lower()), None):
        return Traffic(kind=kind, ranks=data_ranks)
    if not Path(text).exists():
        raise MoetuneError(f"--traffic takes {', '.join(PRESETS)} or a file, not {text[:200]!r}.")
    try:
        steps = args.steps_in(read_bytes(Path(text)).decode("utf-8-sig", errors="replace"))
    except ValueError as error:
        raise MoetuneError(f"{text} is no /metrics page of vLLM in UTF-8: {error}.") from None
    if not any(steps.values()):
        raise MoetuneError(f"{text} is from a server that has not yet run a step.")
    return Traffic.observed(steps, data_ranks)


def read_engine_args(path: Path) -> dict[str, Any]:
    data = read_json_or_yaml(path)
    if not isinstance(data, dict):
        raise MoetuneError(f"{path} must map the engine's arguments to their values.")
    return {str(name).replace("-", "_"): value for name, value in data.items()}
