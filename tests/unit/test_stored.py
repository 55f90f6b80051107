"""What an earlier version stored must open whole."""

import json
from pathlib import Path

import pytest

from moetune import Result
from moetune._options import Options
from moetune._tune_shape import fingerprint
from tests.samples import H100_FILE, IMAGE, SHAPE, environment
from tests.unit.world import World

STORED = Path(__file__).parents[1] / "stored"


def leaves(value, *place):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, *place, key)
    else:
        yield place, value


def test_a_jobs_record_of_format_1_is_served():
    record, world = json.loads((STORED / "record-1.json").read_text()), World()
    world.config_maps[record["metadata"]["name"]] = record
    world.settle()
    stored = json.loads(record["data"]["run.json"])["result"]["shapes"][0]["configs"]
    assert stored.items() <= json.loads(world.served()[IMAGE][H100_FILE]).items()


@pytest.mark.parametrize(
    ("name", "files", "speedup"),
    [("1", 1, 1.063), ("1-lora", 5, 1.087), ("1-sglang", 1, 1.258), ("1-compared", 1, 1.139)],
)
def test_a_measured_result_of_format_1(name, files, speedup):
    path = STORED / f"result-{name}.json"
    result = Result.read(path)
    assert dict(leaves(json.loads(path.read_text()))).items() <= (
        dict(leaves(result.model_dump(mode="json"))).items()
    )
    assert (len(result.files()), round(result.speedup, 3)) == (files, speedup)


def test_new_fields_make_no_earlier_run_unfindable():
    assert fingerprint(environment(), SHAPE, Options()) == "d9858316dc0e099e"
    world = World(devices=[{"name": "a", "nodeSelector": {"a": "b"}}])
    assert world.wishes[0].blueprint.request == "8140f6f5252d7e378e0049f23b46d09f"
