"""An S3 bucket as a store's `StorageBackend`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from moetune._base.errors import MoetuneError
from moetune._base.files import MAX_BYTES

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


_CONFLICT_DELAYS = (0.1, 0.2, 0.5, 1, 2)


class Bucket:
    def __init__(
        self, name: str, prefix: str = "", endpoint: str | None = None, region: str | None = None
    ) -> None:
        self._name, self._prefix = name, f"{prefix.strip('/')}/".lstrip("/")
        self._endpoint, self._region = endpoint, region

    def address(self, key: str) -> str:
        return f"s3://{self._name}/{self._prefix}{key}"

    def create(self, key: str, text: str) -> None:
        with self._client() as client:
            put = partial(client.put_object, Bucket=self._name, Key=self._prefix + key)
            for delay in (*_CONFLICT_DELAYS, None):
                try:
                    put(Body=text.encode(), ContentType="application/json", IfNoneMatch="*")
                    return
                except ClientError as error:
                    # S3 answers so while another write of the key is under way.
                    code = error.response.get("Error", {}).get("Code")
                    if code != "ConditionalRequestConflict" or delay is None:
                        raise
                    time.sleep(delay)

    def read_all(self, folder: str, name: str) -> Iterator[tuple[str, bytes]]:
        with self._client() as client:
            listing = client.get_paginator("list_objects_v2")
            for page in listing.paginate(Bucket=self._name, Prefix=self._prefix + folder):
                for key in (entry["Key"] for entry in page.get("Contents", ())):
                    if key.endswith(f"/{name}"):
                        body = client.get_object(Bucket=self._name, Key=key)["Body"]
                        yield key.split("/")[-2], body.read(MAX_BYTES)

    @contextmanager
    def _client(self) -> Iterator["S3Client"]:
        try:
            yield self._connected
        except ClientError as error:
            refusal = error.response.get("Error", {})
            if refusal.get("Code") != "PreconditionFailed":  # That one means: it is there already.
                reason = f"{refusal.get('Code')}: {refusal.get('Message')}".rstrip(".")
                raise MoetuneError(f"The bucket {self._name} refused ({reason}).") from None
        except (BotoCoreError, ValueError) as error:
            # Not the error's whole text, which has the key and so differs for each object.
            reason = str(error).partition(":")[0].rstrip(".")
            raise MoetuneError(f"The bucket {self._name} cannot be used ({reason}).") from None

    @cached_property
    def _connected(self) -> "S3Client":
        """Not made at start-up, since credentials from a workload identity may come late."""
        session = boto3.Session(region_name=self._region)
        if session.get_credentials() is None:
            raise MoetuneError(f"There are no credentials for the bucket {self._name}.")
        config = Config(
            connect_timeout=3,
            read_timeout=10,
            retries={"total_max_attempts": 2},
            # Many stores other than AWS's know neither bucket subdomains nor its new checksums.
            s3={"addressing_style": "path" if self._endpoint else "auto"},
            request_checksum_calculation="when_required",
        )
        return session.client("s3", endpoint_url=self._endpoint, config=config)
