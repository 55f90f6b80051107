"""The files that users give as options."""

import json

import pytest

from moetune import MoetuneError
from moetune._cli.option_files import read_search_space, read_traffic
from tests.samples import FAST, metrics_page


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([FAST.settings()], indent="\t"),
        "\ufeff" + json.dumps({"configs": [FAST.settings()]}),
        "Configs:\r\n- " + "\r\n  ".join(f"{k.lower()}: {v}" for k, v in FAST.settings().items()),
    ],
    ids=["json", "bom", "yaml"],
)
def test_forms_of_a_list(tmp_path, text):
    (tmp_path / "space").write_text(text)
    assert read_search_space(tmp_path / "space").configs == (FAST.settings(),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([FAST.settings(), {"BLOCK_SIZE_M": 16}]), r"configs\[1\] has no BLOCK_SIZE_N"),
        (json.dumps([FAST.settings() | {"num_warps": 3}]), r"configs\[0\].num_warps is 3.*power"),
        ("BLOCK_SIZE_M: [16, 48]", r"values.BLOCK_SIZE_M\[1\] is 48, which is no power of two"),
        ("BLOCK_SIZE_M: [4, 2]", r"values.BLOCK_SIZE_M\[1\] is 2, and must be from 4 to 512"),
        ("BLOCK_SIZE_N: [8]", r"values.BLOCK_SIZE_N\[0\] is 8, and must be from 16 to 512"),
        ("BLOCK_SIZE_M: [16, x]", r"values.BLOCK_SIZE_M\[1\]"),
        ("values: {num_warps: []}", "values.num_warps is an empty list"),
        ("BLOCK_M: [16]", "BLOCK_M.* is no key"),
        ("[]", "configs is empty"),
        ("", "neither a list"),
        ("a: [1\nb: 2", "neither JSON nor YAML.*line 2"),
    ],
)
def test_a_bad_search_space_is_named_with_its_index(tmp_path, text, message):
    (tmp_path / "space").write_text(text)
    with pytest.raises(MoetuneError, match=message):
        read_search_space(tmp_path / "space")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!bool x", "neither JSON nor YAML"),
        ("a: !!timestamp x", "neither JSON nor YAML"),
        ("a: &a [*a]", "neither JSON nor YAML"),
        (json.dumps({"num_warps": [4] * 1025}), "more than 1024 values"),
        (json.dumps({"GROUP_SIZE_M": [*range(1, 1025)]}), "more than 500,000 combinations"),
        (json.dumps([{}] * 2049), "more than 2048 entries"),
    ],
    ids=lambda value: value[:20],
)
def test_odd_and_oversized_files_are_refused(tmp_path, text, message):
    (tmp_path / "space").write_text(text)
    with pytest.raises(MoetuneError, match=message):
        read_search_space(tmp_path / "space")


def test_yaml_anchors_work(tmp_path):
    (tmp_path / "space").write_text(f"- &a {FAST.settings()}\n- {{<<: *a, num_warps: 8}}")
    assert read_search_space(tmp_path / "space").configs[1] == FAST._replace(warps=8).settings()


@pytest.mark.parametrize("form", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_saved_metrics_page_gives_the_traffic(tmp_path, form):
    page = metrics_page({1: 3, 100: 2})
    buckets = "".join(line for line in page.splitlines(keepends=True) if "_bucket" in line)
    (path := tmp_path / "metrics").write_bytes(form(buckets).encode())
    traffic = read_traffic(str(path), 2)
    assert ({n: c for n, c in traffic.steps.items() if c}, traffic.ranks) == ({1: 3, 107: 2}, 2)
    assert read_traffic("Decode", 1).kind == "decode"


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (None, "--traffic takes mixed, decode, prefill or a file"),
        ("<html>", "it has no vllm:iteration_tokens_total"),
        (metrics_page({1: 1}).replace("} 1.0", "} NaN"), "a bucket that is no number"),
        (metrics_page({1: 1}).replace("} 1.0", "} 0.0"), "has not yet run a step"),
    ],
    ids=["absent", "other", "nan", "idle"],
)
def test_a_useless_metrics_page_is_refused(tmp_path, page, message):
    if page:
        (tmp_path / "metrics").write_text(page)
    with pytest.raises(MoetuneError, match=message):
        read_traffic(str(tmp_path / "metrics"), 1)
