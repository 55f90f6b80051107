"""Shortens a model, so that one rank's weights fit a GPU."""

from collections.abc import Mapping
from typing import Any

from moetune._base.errors import MoetuneError
from moetune._planning.fields import CONFIG
from moetune._planning.server_args import ServerArgs
from moetune._runner.process import EngineProcess

_LAYERS = "num_hidden_layers"
_ROOM = 0.75  # of the GPU's memory. The rest is for the KV cache, graphs and repacking.


def layer_count(files: Mapping[str, Any]) -> int | None:
    count = _language_model(files[CONFIG]).get(_LAYERS)
    return count if isinstance(count, int) else None


def layers_that_fit(files: Mapping[str, Any], args: ServerArgs, asker: EngineProcess) -> int | None:
    """Return how many layers fit. Return None if that cannot be told, which the start will show."""
    count, flags = layer_count(files), args.words(with_step=True)
    offloaded = args.keywords().get("cpu_offload_gb", 0) * 2**30
    try:
        # In steps, since the first layers and the embedding may have other sizes than the rest.
        while count and count > 1:
            shorter = with_layers(files, count)
            weights, gpu = asker.call("memory", shorter, flags)
            if weights <= (room := _ROOM * gpu + offloaded):
                break
            count = max(int(count * room / weights), 1)
    except MoetuneError:
        return None
    return count


def with_layers(files: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Return the configs with only the first layers. Lists with an entry for each are cut too."""
    config = files[CONFIG]
    own = _language_model(config)
    whole = own[_LAYERS]
    cut = {
        key: value[:count]
        for key, value in own.items()
        if isinstance(value, list | str) and len(value) == whole
        if any(word in key for word in ("layer", "pattern"))
    }
    shorter = own | cut | {_LAYERS: count}
    sections = {key: shorter for key, value in config.items() if value is own}
    return {**files, CONFIG: config | sections if sections else shorter}


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    sections = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return next((each for each in sections if isinstance(each, dict)), config)
