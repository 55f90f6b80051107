"""Keeps runs in an S3 bucket. A run's objects are never changed or deleted."""

from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from moetune._errors import MoetuneError
from moetune._result import RESULT_FILE, Result

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class StoreError(MoetuneError):
    exit_code = 1


class Bucket:
    def __init__(
        self, name: str, prefix: str = "", endpoint: str | None = None, region: str | None = None
    ) -> None:
        self._name, self._prefix = name, prefix.strip("/")
        self._endpoint, self._region = endpoint, region
        self._connected: S3Client | None = None

    def put(self, folder: str, result: Result) -> str:
        """Store a run below `folder`, and return its address. Doing so twice changes nothing."""
        # Apart, so that nothing that looks for a measurement can find a replay.
        kind = "replays" if result.replay else "runs"
        base = "/".join(filter(None, [self._prefix, kind, folder, result.run]))
        # The record goes last: where it is, the run is whole.
        for name, text in (result.files() | {RESULT_FILE: result.model_dump_json()}).items():
            self._create(f"{base}/{name}", text)
        return f"s3://{self._name}/{base}/"

    def _create(self, key: str, text: str) -> None:
        try:
            self._client().put_object(
                Bucket=self._name,
                Key=key,
                Body=text.encode(),
                ContentType="application/json",
                IfNoneMatch="*",
            )
        except ClientError as error:
            refusal = error.response.get("Error", {})
            if refusal.get("Code") != "PreconditionFailed":
                reason = f"{refusal.get('Code')}: {refusal.get('Message')}".rstrip(".")
                raise StoreError(f"The bucket {self._name} refused it ({reason}).") from None
        except (BotoCoreError, ValueError) as error:
            # Not the error's whole text, which has the key and so differs for each object.
            reason = str(error).partition(":")[0].rstrip(".")
            raise StoreError(f"The bucket {self._name} cannot be used ({reason}).") from None

    def _client(self) -> "S3Client":
        # Not at start-up, since credentials from a workload identity may come late.
        if self._connected is None:
            session = boto3.Session(region_name=self._region)
            if session.get_credentials() is None:
                raise StoreError(f"There are no credentials for the bucket {self._name}.")
            config = Config(
                connect_timeout=3,
                read_timeout=10,
                retries={"total_max_attempts": 2},
                # Many stores other than AWS's know neither bucket subdomains nor its new checksums.
                s3={"addressing_style": "path" if self._endpoint else "auto"},
                request_checksum_calculation="when_required",
            )
            self._connected = session.client("s3", endpoint_url=self._endpoint, config=config)
        return self._connected
