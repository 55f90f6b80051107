"""Looks up a setting under the several names and nestings that model authors use."""

from collections.abc import Iterator, Mapping
from typing import Any

from moetune._base.errors import MoetuneError, UnsureError

CONFIG, MAX_LAYERS = "config.json", 512
# Sections that may hold the language model. Vision and audio towers have like-named fields.
_SECTIONS = (
    *("thinker_config", "text_config", "language_config", "llm_config", "config", "text"),
    *("ffn_config", "moe"),
)


def family_of(config: Mapping[str, Any]) -> str:
    """Return the model_type of a config's language model."""
    return next(Fields.nestings(config)).word("model_type") or ""


class Fields:
    """A config's settings, where an inner section's take precedence."""

    def __init__(self, sections: list[Mapping[str, Any]]) -> None:
        self._sections = sections

    @classmethod
    def nestings(cls, config: Mapping[str, Any], *outer: Mapping[str, Any]) -> Iterator["Fields"]:
        """Yield each section that may describe the language model, the deepest first."""
        for name in _SECTIONS:
            if isinstance(config.get(name), dict):
                yield from cls.nestings(config[name], config, *outer)
        yield cls([config, *outer])

    def within(self, section: Mapping[str, Any]) -> "Fields":
        return Fields([section, *self._sections])

    def section(self, name: str) -> Mapping[str, Any]:
        value = self.get(name)
        return value if isinstance(value, dict) else {}

    def find(self, *names: str) -> tuple[str, Any] | None:
        """Return the name and value of the first of these fields that is set."""
        for section in self._sections:
            for name in names:
                if section.get(name) is not None:
                    return name, section[name]
        return None

    def get(self, *names: str) -> Any:
        found = self.find(*names)
        return found[1] if found else None

    def defines(self, *names: str) -> bool:
        """Return whether the innermost section itself sets one of these fields."""
        return any(self._sections[0].get(name) for name in names)

    def word(self, *names: str) -> str | None:
        value = self.get(*names)
        return None if value is None else str(value).strip().lower()

    def numbers(self, *names: str) -> Any:
        """Return a whole number or a list of them, or None if the field is not set."""
        name, value = self.find(*names) or ("", None)
        if value is None or value == []:
            return None
        return self.sizes(name, name) if isinstance(value, list) else self.sizes(name, name)[0]

    def sizes(self, what: str, *names: str) -> list[int]:
        """Return a size that is given once, or once for each layer."""
        # By name first: an expert's own width further out beats the dense width further in.
        found = next(filter(None, map(self.find, names)), None)
        if found is None:
            raise UnsureError(
                f"its config does not give {what} ({', '.join(names[:3])} or the like). "
                "Add that field, or write a job with an inline model.shape"
            )
        name, value = found
        values = value if isinstance(value, list) and value else [value]
        if len(values) > MAX_LAYERS:
            raise MoetuneError(f"its {name} lists more than {MAX_LAYERS} layers")
        if not all(type(n) is int or (type(n) is float and n.is_integer()) for n in values):
            what = "text, and " * any(isinstance(n, str) for n in values) + "no whole number"
            raise MoetuneError(f"its {name} is {repr(value)[:40]}, which is {what}")
        return [int(n) for n in values]
