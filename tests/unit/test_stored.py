"""What an earlier version stored must open whole."""

import json
from pathlib import Path

from moetune import Result

STORED = Path(__file__).parents[1] / "stored"


def test_a_measured_result_of_format_1():
    path = STORED / "result-1.json"
    result = Result.read(path)
    assert result.model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())
    assert list(result.files()) == [result.shapes[0].file]
    assert round(result.speedup, 3) == 1.063
