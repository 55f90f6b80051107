"""What a pod reports is untrusted."""

import json
from dataclasses import replace

import pytest

from moetune import MoetuneError
from moetune._records.options import Options
from moetune._records.task import TuneWork
from moetune_operator._tasks.attempt import validate
from tests.samples import FAST, SHAPE, result

WORK = TuneWork(shapes=[SHAPE], options=Options())


def altered(*path, to):
    body = node = json.loads(result().model_dump_json())
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = to
    return json.dumps(body)


def with_config(**settings):
    return altered("shapes", 0, "configs", "8", to=FAST.settings() | settings)


def test_a_good_result_passes_whole():
    good = result()
    assert validate(good.model_dump_json(), WORK) == good


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("", "without one"),
        ("{", "Invalid JSON"),
        (" " * 600_000, "larger than 512 KiB"),
        (altered("created", to="0001-01-01T00:00:00+01:00"), "is dated 0001-01-01"),
        (altered("created", to="2999-01-01T00:00:00Z"), "is dated 2999-01-01"),
        (altered("format_version", to=3), "format_version"),
        (altered("shapes", 0, "file", to="../../etc/passwd"), "not the file's name"),
        (altered("environment", "device_name", to="a\nb"), "no device name"),
        (altered("environment", "triton_version", to="x" * 999), "at most 250"),
        (altered("shapes", 0, "rows", 0, "after_us", to=0), "after_us"),
        (altered("shapes", 0, "configs", to={}), "configs"),
        (altered("shapes", 0, "configs", "8", to={}), "BLOCK_SIZE_M is missing"),
        (with_config(evil=1), "'evil' is no key"),
        (with_config(BLOCK_SIZE_M=48), "no power of two"),
        (with_config(num_stages=0), "out of range"),
        (with_config(num_warps="4"), "valid integer"),
        (altered("shapes", 0, "down_configs", to={"8": {"USE_TMA": True}}), "is missing"),
        (altered("shapes", 0, "down_configs", to={"8": FAST.settings() | {"x": 1}}), "no key"),
        (result(replay=True).model_dump_json(), "it is a replay"),
        (result([replace(SHAPE, hidden=64)]).model_dump_json(), "not for the shapes"),
        (result(options=Options(tokens=[8])).model_dump_json(), "options"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_result_is_refused(output, message):
    with pytest.raises(MoetuneError, match=message):
        validate(output, WORK)
