"""Parses and compares references to container images."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from moetune_operator._resource.names import Manifest


class _Reference(NamedTuple):
    repository: str
    tag: str
    digest: str


def same_image(first: str, second: str) -> bool:
    a, b = _parse(first), _parse(second)
    if a.digest and b.digest:
        return a.digest == b.digest
    return bool(a.tag) and (a.repository, a.tag) == (b.repository, b.tag)


def same_repository(first: str, second: str) -> bool:
    return _parse(first).repository == _parse(second).repository


def named_digest(image: str) -> str:
    return _parse(image).digest


def may_move(image: str) -> bool:
    """Return whether a tag may point to another image later. A full version number may not."""
    reference = _parse(image)
    return not (reference.digest or re.search(r"\d+\.\d+\.\d+", reference.tag))


def is_listed(image: str, patterns: Iterable[str]) -> bool:
    """Return whether an image matches one of the patterns.

    A pattern is a repository, optionally with a tag or digest. `*` matches any text.
    """
    reference = _parse(image)
    for pattern in patterns:
        wanted = _parse(pattern, default_tag="")
        if wanted.digest:
            version = reference.digest == wanted.digest
        else:  # The runtime ignores the tag beside a digest, so that tag proves nothing.
            tagged = not reference.digest and fnmatchcase(reference.tag, wanted.tag)
            version = not wanted.tag or tagged
        if version and fnmatchcase(reference.repository, wanted.repository):
            return True
    return False


def digest_of(container_status: Manifest) -> str | None:
    """Return the digest that a container runs. Runtimes differ in what they put before it."""
    return str(container_status.get("imageID", "")).rpartition("@")[2][:80] or None


def _parse(image: str, default_tag: str = "latest") -> _Reference:
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:  # That colon was a registry's port.
        repository, tag = name, "" if digest else default_tag
    for default in ("index.docker.io/", "docker.io/", "library/"):
        repository = repository.removeprefix(default)
    return _Reference(repository, tag, digest)
