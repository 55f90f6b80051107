"""Checks that a kernel can be launched with a config that comes from outside."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field, StrictBool, StrictInt

from moetune._kernel.config import DOWN_OFF, Settings
from moetune._kernel.parameters import KEYS, PARAMETERS


def check_launchable(settings: Settings) -> Settings:
    # The kernel for grouped weights, which alone is given SPLIT_K, finds the other keys itself.
    return _check(settings, ("BLOCK_SIZE_M", "GROUP_SIZE_M") if "SPLIT_K" in settings else KEYS)


def _check_down(settings: Settings) -> Settings:
    return settings if settings == DOWN_OFF else _check(settings, KEYS)


def _check(settings: Settings, needed: Iterable[str]) -> Settings:
    if missing := [key for key in needed if key not in settings]:
        raise ValueError(f"{missing[0]} is missing")
    for key, value in settings.items():
        if key not in PARAMETERS:
            raise ValueError(f"{key[:40]!r} is no key of the kernel")
        if not (1 if key in KEYS else 0) <= value <= 1024:
            raise ValueError(f"{key} is out of range")
        if PARAMETERS[key].power_of_two and value & (value - 1):
            raise ValueError(f"{key} is no power of two")
    return settings


Launchable = Annotated[dict[str, StrictInt | StrictBool], AfterValidator(check_launchable)]
LaunchableDown = Annotated[dict[str, StrictInt | StrictBool], AfterValidator(_check_down)]
Count = Annotated[int, Field(ge=1, le=2**31)]  # of tokens
Microseconds = Annotated[float, Field(ge=1e-3, le=1e9)]
