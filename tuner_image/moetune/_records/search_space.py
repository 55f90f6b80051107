"""A user's own search space, as `--search-space` and `tuning.searchSpace` give it."""

from collections.abc import Mapping
from math import prod
from typing import Any, Self

from pydantic import StrictInt, model_validator

from moetune._base.schema import Resource
from moetune._kernel.parameters import KEYS, PARAMETERS, current_value, spelled

MAX_CONFIGS = 2048  # The grid of vLLM's own tuner has 1,920.
_MAX_VALUES, _MAX_COMBINATIONS = 1024, 500_000


class SearchSpace(Resource):
    """The configs to choose from, in place of the built-in space. Give one of the two."""

    configs: tuple[dict[str, StrictInt], ...] | None = None
    """Whole configs, each with all six keys."""
    values: dict[str, tuple[StrictInt, ...]] | None = None
    """The values to combine for each key. A key that is left out has the built-in ones."""

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        configs = data.get("configs")
        if isinstance(configs, list | tuple) and len(configs) > MAX_CONFIGS:
            raise ValueError(f"configs has more than {MAX_CONFIGS} entries")
        listed = [_normalised(each) for each in configs] if isinstance(configs, list) else configs
        return data | {"configs": listed, "values": _normalised(data.get("values"))}

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if (self.configs is None) == (self.values is None):
            raise ValueError("give either configs or values")
        if not (self.configs or self.values):
            raise ValueError(f"{'configs' if self.values is None else 'values'} is empty")
        for index, config in enumerate(self.configs or ()):
            for key, value in config.items():
                _check_value(f"configs[{index}].{key[:40]}", key, value)
            if missing := [key for key in KEYS if key not in config]:
                raise ValueError(f"configs[{index}] has no {missing[0]}")
        for key, values in (self.values or {}).items():
            if not values:
                raise ValueError(f"values.{key[:40]} is an empty list")
            for index, value in enumerate(values):
                _check_value(f"values.{key[:40]}[{index}]", key, value)
        axes = {key: PARAMETERS[key].values for key in KEYS} | (self.values or {})
        if prod(len(set(values)) for values in axes.values()) > _MAX_COMBINATIONS:
            raise ValueError(f"values has more than {_MAX_COMBINATIONS:,} combinations")
        return self


def _normalised(settings: Any) -> Any:
    """Return a config or a table of values with the parameter table's spelling and values."""
    if not isinstance(settings, Mapping):
        return settings
    if any(isinstance(value, list) and len(value) > _MAX_VALUES for value in settings.values()):
        raise ValueError(f"a key has more than {_MAX_VALUES} values")
    named = {spelled(key): value for key, value in settings.items()}
    if len(named) < len(settings):
        raise ValueError("a key is given twice, in different letter case")
    return {
        key: [_number(key, n) for n in value] if isinstance(value, list) else _number(key, value)
        for key, value in named.items()
    }


def _number(key: str, value: Any) -> Any:
    is_switch = type(value) is bool and key in PARAMETERS and PARAMETERS[key].is_switch
    return int(value) if is_switch else current_value(key, value)


def _check_value(place: str, key: str, value: int) -> None:
    if key not in PARAMETERS:
        raise ValueError(f"{place} is no key; they are {', '.join(PARAMETERS)}")
    try:
        PARAMETERS[key].check(value)
    except ValueError as error:
        raise ValueError(f"{place} {error}") from None
