"""Stores and finds runs in a storage backend: a folder or a bucket."""

import heapq
import logging
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.files import MAX_BYTES, prepare_folder, write_text
from moetune._base.schema import explain
from moetune._records.result import RESULT_FILE, Result, newest_first
from moetune._records.shape_result import ShapeResult

logger = logging.getLogger("moetune")

_MAX_REUSABLE = 4  # Only the newest is wanted, unless the operator refuses it.


class StorageBackend(Protocol):
    def address(self, key: str) -> str: ...

    def create(self, key: str, text: str) -> None:
        """Write a text, unless the key exists."""

    def read_all(self, folder: str, name: str) -> Iterator[tuple[str, bytes]]:
        """Yield each file of this name below `folder`, with the name of its own folder."""


class Store:
    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend

    def put(self, folder: str, result: Result) -> str:
        """Store a run below `folder`, and return its address. Doing so twice changes nothing."""
        base = f"{_kind(result.replay)}/{folder}/{result.run}"
        # The record goes last: where it is, the run is whole.
        for name, text in (result.files() | {RESULT_FILE: result.model_dump_json()}).items():
            self._backend.create(f"{base}/{name}", text)
        return self.address(folder, result)

    def address(self, folder: str, result: Result) -> str:
        return self._backend.address(f"{_kind(result.replay)}/{folder}/{result.run}/")

    def keep(self, result: Result) -> None:
        """Store each new shape by itself, so that any later run finds it by its fingerprint."""
        for shape_result in result.shapes:
            if not shape_result.reused or self._lacks_tables(shape_result, replay=result.replay):
                alone = result.with_shapes([shape_result]).with_verifications({})
                alone = alone.model_copy(update={"configs_tried": shape_result.configs_tried})
                self.put(_prefix(shape_result.fingerprint), alone)

    def _lacks_tables(self, reused: ShapeResult, *, replay: bool) -> bool:
        known = self.find(reused.fingerprint, replay=replay)
        return bool(known and any(t not in known.tables for t in reused.as_reused().tables))

    def find(self, fingerprint: str, *, replay: bool) -> ShapeResult | None:
        for run in self.reusable(_prefix(fingerprint), replay=replay):
            if run.is_reusable and run.shapes[0].fingerprint == fingerprint:
                return run.shapes[0].as_reused()
        return None

    def reusable(self, folder: str, *, replay: bool, name_prefix: str = "") -> list[Result]:
        """Return the newest few runs that were not cut short, disturbed or postdated."""
        runs = (
            run
            for run in self._whole(f"{_kind(replay)}/{folder}/")
            if run.replay == replay and not (run.warnings or run.is_postdated)
            if run.run.startswith(name_prefix)
        )
        return heapq.nlargest(_MAX_REUSABLE, runs, key=lambda run: run.created)

    def everything(self) -> list[Result]:
        """Return all runs. The store's address may also be that of a part of it, or of one run."""
        return newest_first(self._whole(""))

    def _whole(self, folder: str) -> Iterator[Result]:
        for name, text in self._backend.read_all(folder, RESULT_FILE):
            try:
                run = Result.from_json(text)
            except ValidationError as error:
                logger.warning("Skipped the stored run %r: %r", name, explain(error))
                continue
            # The name is a digest of the configs, so it shows damage that still parses.
            if run.run == name:
                yield run
            else:
                logger.warning("Skipped the stored run %r: its content does not match it", name)


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def address(self, key: str) -> str:
        return str(self._root / key)

    def create(self, key: str, text: str) -> None:
        if not (path := self._root / key).exists():
            prepare_folder(path.parent)
            write_text(path, text)

    def read_all(self, folder: str, name: str) -> Iterator[tuple[str, bytes]]:
        for path in (self._root / folder).rglob(name):
            with suppress(OSError), path.open("rb") as file:
                yield path.parent.name, file.read(MAX_BYTES)


def open_store(url: str, *, write: bool = True) -> Store:
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        if write:
            prepare_folder(Path(url))
        return Store(Folder(Path(url)))
    bucket, _, prefix = rest.partition("/")
    if scheme.lower() != "s3" or not bucket:
        raise MoetuneError(f"A store is a folder or s3://bucket/prefix, not {url}.")
    if find_spec("boto3") is None:
        raise MoetuneError("A bucket needs boto3: install moetune with the extra 'tuner'.")
    from moetune._store.bucket import Bucket

    return Store(Bucket(bucket, prefix))


def _kind(replay: bool) -> str:
    """Return the top folder. Replays have their own, so that none is taken for a measurement."""
    return "replays" if replay else "runs"


def _prefix(fingerprint: str) -> str:
    return f"by_fingerprint/{fingerprint}"  # No namespace's name has an underscore.
