"""Lists the configs that lie one step from another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from moetune._kernel.config import Config

Axes = Mapping[str, Sequence[int]]  # ascending values, by key
# By key, 1 is the next higher value and -1 the next lower. A step is also taken backwards.
Step = Mapping[str, int]


def neighbours(config: Config, axes: Axes, steps: Iterable[Step] = ()) -> Iterator[Config]:
    """Yield the neighbours of a config. Without `steps`, each differs in one key."""
    settings = config.settings()
    for step in steps or ({key: 1} for key in axes):
        for sign in (-1, 1):
            changes = {
                key: _next_value(axes[key], settings.get(key, 0), direction * sign)
                for key, direction in step.items()
            }
            if all(changes.values()):
                yield Config.from_settings(settings | changes)


def _next_value(axis: Sequence[int], value: int, direction: int) -> int:
    """Return the nearest value of an axis in this direction, or 0 beyond its end."""
    return next((n for n in axis[::direction] if (n - value) * direction > 0), 0)
