"""What a reference to a container image stands for."""

import re
from typing import NamedTuple


class _Reference(NamedTuple):
    repository: str
    tag: str
    digest: str


def same_image(first: str, second: str) -> bool:
    a, b = _parse(first), _parse(second)
    if a.digest and b.digest:
        return a.digest == b.digest
    return bool(a.tag) and (a.repository, a.tag) == (b.repository, b.tag)


def may_move(image: str) -> bool:
    """A tag with a whole version number is taken to stay."""
    reference = _parse(image)
    return not (reference.digest or re.search(r"\d+\.\d+\.\d+", reference.tag))


def _parse(image: str) -> _Reference:
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:  # That colon was a registry's port.
        repository, tag = name, "" if digest else "latest"
    for default in ("index.docker.io/", "docker.io/", "library/"):
        repository = repository.removeprefix(default)
    return _Reference(repository, tag, digest)
