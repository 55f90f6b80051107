"""Failures whose message is written for the user."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class MoetuneError(Exception):
    """Bad input, or a machine that cannot do the work. Trying again will not help."""

    exit_code = 2


class UnsureError(MoetuneError):
    """A model's layers cannot be told from its config, though the engine may know them."""


class DenseModelError(MoetuneError):
    """The model has no mixture-of-experts layer."""


class NothingToTuneError(MoetuneError):
    """The experts' kernels read no config."""


class NothingToTuneOnGpuError(NothingToTuneError):
    """They read none on this GPU, though they may on another."""


class UnreachableError(MoetuneError):
    """A server did not answer, which may pass."""


class EngineError(MoetuneError):
    """The engine or Ray failed while tuning."""

    exit_code = 1


@contextmanager
def errors_as_messages(program: str) -> Iterator[None]:
    """End a command that fails with one line and an exit code."""
    try:
        try:
            yield
        except OSError as error:
            if error.filename is None:
                raise
            name = str(error.filename)[:200]
            raise MoetuneError(f"Cannot use {name}: {error.strerror}.") from None
    except MoetuneError as error:
        print(f"{program}: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)


def printable(text: str) -> str:
    """Replace the control characters in text from a file, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else "\N{REPLACEMENT CHARACTER}" for c in text)


def summary(error: BaseException) -> str:
    """Describe another library's exception in one line."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300]}".removesuffix(": ")
