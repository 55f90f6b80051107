import pytest

from moetune._formats.vllm import ENGINE

ALL = [1, 2, 3, 4, 5, 32, 33, 64, 65, 97]


@pytest.fixture(scope="module", params=ENGINE.tested_versions)
def answers(in_vllm, plugin, request):
    found, _ = in_vllm(
        "drive_lora.py", version=request.param, beside=[plugin], TRITON_INTERPRET="1"
    )
    assert found["version"].startswith(request.param)
    return found


def test_the_baseline_is_what_the_server_launches_at_a_real_shape(answers):
    for tokens, (ours, launched) in answers["qwen3"].items():
        assert ours == launched, tokens
    assert len({str(ours) for ours, _ in answers["qwen3"].values()}) > 3


def test_the_variable_alone_changes_what_is_launched(answers):
    assert all(answers["unfiled"][n] != each for n, each in answers["without"].items())


def test_our_files_change_only_where_something_won(answers):
    changed = [n for n, each in answers["with"].items() if each != answers["without"][n]]
    assert changed == ["3", "4"]
    assert answers["with"]["3"]["tiles"] == [
        [32, 16, 32, 1, 4, 3, 2, 32, 32, 16, 1, 2, 2, 1],
        [32, 16, 64, 1, 8, 4, 1, 32, 64, 16, 1, 4, 5, 1],
    ]
    assert answers["other layout"] == answers["with"]


def test_the_plugin_honours_the_key_and_nothing_else(answers):
    by_rule, by_key = ALL[1:], [1, 2, *ALL[4:]]
    assert answers["sorting"] == {
        "unknown version": by_rule,
        "plugin": by_key,
        "upper case": by_key,
        "expert parallel": ALL,
        "no key": by_rule,
    }


def test_the_kernels_agree_with_the_reference_which_sees_one_that_is_left_out(answers):
    runs = answers["runs"]
    assert {name: each["reasons"] for name, each in runs.items()} == {
        "plain": ["right", "right", "wrong output"],
        "joined": ["right", "wrong output"],
        "expert parallel": ["right", "right", "wrong output"],
    }
    assert (
        runs["plain"]["tiled"]
        == {"0.26": [], "0.35": [1, 3], "0.36": [1, 3, 66]}[answers["version"][:4]]
    )
    assert [each["last naive"] for each in runs.values()] == [1, 1, None]
