"""What a reference to a container image stands for."""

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


def may_move(image: str) -> bool:
    """A tag with a whole version number is taken to stay."""
    reference = _parse(image)
    return not (reference.digest or re.search(r"\d+\.\d+\.\d+", reference.tag))


def is_listed(image: str, patterns: Iterable[str]) -> bool:
    """A pattern is a repository, with a tag or digest if only that counts. `*` is any text."""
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
    """What a container really runs. Runtimes differ in what they put before the digest."""
    return str(container_status.get("imageID", "")).rpartition("@")[2][:80] or None


def _parse(image: str, default_tag: str = "latest") -> _Reference:
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:  # That colon was a registry's port.
        repository, tag = name, "" if digest else default_tag
    for default in ("index.docker.io/", "docker.io/", "library/"):
        repository = repository.removeprefix(default)
    return _Reference(repository, tag, digest)
