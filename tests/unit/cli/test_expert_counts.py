import json

import numpy as np
import pytest

from moetune import MoetuneError
from moetune._cli.expert_counts import read_expert_counts
from moetune._records.options import Options
from tests.samples import SHAPE, write_json

# A dense layer, and two that favour different experts. Added up, they would look uniform.
LAYERS = [[0.0, 0.0, 0.0, 0.0], [40.0, 30.0, 20.0, 10.0], [20.0, 40.0, 60.0, 80.0]]
BY_RANK = (400_000_000, 300_000_000, 200_000_000, 100_000_000)


@pytest.mark.parametrize(
    "content", [{"logical_count": LAYERS}, {"Logical_Count": [LAYERS] * 2, "rank": 0}, LAYERS]
)
def test_layers_are_averaged_by_rank_so_that_their_skew_stays(tmp_path, content):
    (tmp_path / "counts.json").write_text(json.dumps(content), encoding="utf-8-sig")
    assert read_expert_counts(tmp_path / "counts.json") == BY_RANK


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float16", ">f8"])
def test_a_numpy_file_reads_the_same(tmp_path, dtype):
    with (tmp_path / "counts.NPY").open("wb") as file:
        np.save(file, np.array(LAYERS, dtype))
    assert read_expert_counts(tmp_path / "counts.NPY") == BY_RANK


def test_one_row_of_whole_numbers_is_taken_as_it_is_and_must_fit_the_model(tmp_path):
    counts = read_expert_counts(write_json(tmp_path / "counts", [90, 4, 31]))
    assert counts == (90, 4, 31)
    with pytest.raises(MoetuneError, match="3 expert counts, but the model has 128"):
        Options(expert_counts=counts).check([SHAPE])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"counts": LAYERS}, "no key logical_count"),
        ([[1, 2], [3]], "equal rows"),
        (["many"], "no array of numbers"),
        ([1, -1], "negative"),
        ([1, None], "no number"),
        ([[0, 0]], "all zero"),
        ([], "a row of 1 to 5120 counts"),
        (7, "a row of 1 to 5120 counts"),
    ],
)
def test_bad_counts_are_named(tmp_path, content, message):
    with pytest.raises(MoetuneError, match=message):
        read_expert_counts(write_json(tmp_path / "counts", content))


def test_a_pickle_in_a_numpy_file_is_not_loaded(tmp_path):
    np.save(tmp_path / "counts.npy", np.array([1, 2], object))
    with pytest.raises(MoetuneError, match="no array of numbers"):
        read_expert_counts(tmp_path / "counts.npy")
