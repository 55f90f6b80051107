import gzip
import json
from contextlib import ExitStack

import pytest

from hack.minio import Minio
from moetune import MoetuneError, Result
from moetune._store.runs import open_store
from tests.samples import H100_FILE, H100_RECORDING, result, write_json


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        minio = Minio(tmp_path_factory.mktemp("minio"), cleanup)
        for name, value in (minio.credentials | {"AWS_ENDPOINT_URL": minio.endpoint}).items():
            patch.setenv(name, value)
        yield minio


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path, minio):
    return open_store(
        str(tmp_path) if request.param == "folder" else f"s3://moetune/{tmp_path.name}"
    )


def test_a_kept_shape_is_found_by_its_fingerprint_alone(store):
    run = result()
    (part,) = run.shapes
    store.keep(run)
    store.keep(run)
    assert store.find(part.fingerprint, replay=False) == part.model_copy(update={"reused": True})
    assert store.find(part.fingerprint, replay=True) is None
    assert store.find("1" * 16, replay=False) is None


def test_a_disturbed_or_corrupt_run_is_not_reused(store):
    run = result()
    part = run.shapes[0].model_copy(update={"warnings": ("The GPU is shared.",)})
    store.keep(run.model_copy(update={"shapes": (part,)}))
    store._backend.create(f"runs/by_fingerprint/{part.fingerprint}/other/result.json", "{")
    assert store.find(part.fingerprint, replay=False) is None


def test_a_store_that_cannot_be_used_is_named(minio):
    with pytest.raises(MoetuneError, match=r"The bucket absent refused \(NoSuchBucket"):
        open_store("s3://absent").find("0", replay=False)
    with pytest.raises(MoetuneError, match="a folder or s3://"):
        open_store("gs://bucket")


def test_a_page_is_written_from_a_runs_address(moetune, tmp_path, minio):
    address = open_store("s3://moetune/pages").put("team", result())
    assert moetune("report", address).returncode == 0
    assert H100_FILE in (tmp_path / "report.html").read_text()
    assert "There is no result of moetune in" in moetune("report", "s3://moetune/empty").stderr


def test_an_equal_run_is_reused_and_a_new_triton_tunes_again(moetune, tmp_path, minio):
    def tune(recording, out):
        args = ("--effort", "quick", "--store", "s3://moetune/cli", "--out", out)
        done = moetune("tune", "--replay", recording, *args)
        assert done.returncode == 0, done.stderr
        return Result.read(tmp_path / out / "result.json"), done.stderr

    first, _ = tune(H100_RECORDING, "first")
    again, progress = tune(H100_RECORDING, "again")
    assert (again.configs_tried, progress) == (0, "")
    assert (tmp_path / "again" / H100_FILE).read_text() == first.files()[H100_FILE]

    recording = json.loads(gzip.decompress(H100_RECORDING.read_bytes()))
    recording["versions"]["triton"] = "3.7.0"
    newer, _ = tune(write_json(tmp_path / "newer.json", recording), "newer")
    assert newer.configs_tried == first.configs_tried > 0
