"""A real S3 server on loopback."""

import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from hack.paths import CLUSTER, prepared
from hack.processes import Process, free_port, is_listening, wait_for

BUCKET = "moetune"


class Minio:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._port = folder, free_port()
        self.endpoint = f"http://127.0.0.1:{self._port}"
        self._user, self._password = "moetune", secrets.token_hex(16)
        self.credentials = {
            "AWS_ACCESS_KEY_ID": self._user,
            "AWS_SECRET_ACCESS_KEY": self._password,
        }
        session = boto3.Session(self._user, self._password, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint)
        self.start()
        cleanup.callback(self.stop)
        wait_for("the bucket", self._create_bucket)

    def start(self) -> None:
        program = prepared(CLUSTER / "bin" / "minio")
        self.process = Process(
            [program, "server", "minio", f"--address=127.0.0.1:{self._port}"],
            self._folder / "minio.log",
            {"MINIO_ROOT_USER": self._user, "MINIO_ROOT_PASSWORD": self._password},
        )
        wait_for("MinIO", lambda: is_listening(self._port))

    def stop(self) -> None:
        self.process.stop()

    def objects(self, prefix: str = "") -> dict[str, bytes]:
        listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
        keys = [entry["Key"] for entry in listed]
        return {key: self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}

    def _create_bucket(self) -> bool:
        with suppress(BotoCoreError, ClientError):
            return bool(self.client.create_bucket(Bucket=BUCKET))
        return False
