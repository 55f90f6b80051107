"""Reading servers from whole manifests. The cases have model-labelled answers."""

import json
from pathlib import Path

import pytest

from moetune_operator._kubectl.survey import in_manifests

CASES = json.loads((Path(__file__).parents[2] / "cases" / "manifests.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    rows, may_be_unknown = in_manifests(case["objects"]), case.get("may_be_unknown")
    assert rows if may_be_unknown else len(rows) == 1
    for row in rows:
        known = {k: v for k, v in case["expect"].items() if k not in row["unknown"]}
        assert {key: row[key] for key in known} == (known if may_be_unknown else case["expect"])
