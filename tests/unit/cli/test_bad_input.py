"""Odd paths and files give one line, lose nothing, and send no control character to a terminal."""

from dataclasses import replace

import pytest

from moetune._kernel.setup import Backend
from moetune._output.console import print_result
from moetune._records.options import Options
from tests.samples import QWEN, result, write_json

LONG, ESCAPE = "x" * 300, "\x1b]0;title\x07"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["report", "result.json", "--out", "result.json"], "would replace result.json"),
        (["report", ".", "--out", "link"], "would replace link"),
        (["report", "result.json", "--out", "."], ". is a folder"),
        (["report", "result.json", "--out", LONG], "File name too long"),
        (["report", LONG], "File name too long"),
        (["report", "huge.json"], "floor_us"),
        (["export", LONG, "--to", "model"], "File name too long"),
        (["export", ".", "--to", "model", "--dir", "missing"], "no model's folder missing"),
        (["plan", "odd.json"], "Cannot tune odd.json"),
        (["report", "key.json"], "]0;title"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_the_cause_is_named_in_one_line(moetune, tmp_path, args, message):
    result().write(tmp_path)
    before = (tmp_path / "result.json").read_text()
    (tmp_path / "link").symlink_to("result.json")
    (tmp_path / "huge.json").write_text(before.replace('"floor_us": null', '"floor_us": 1e308'))
    write_json(tmp_path / "key.json", result().model_dump(mode="json") | {ESCAPE: 1})
    write_json(
        tmp_path / "odd.json", QWEN | {"quantization_config": {"quant_method": f"mx{ESCAPE}"}}
    )
    done = moetune(*args)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line, line.isprintable()) == (2, True, True)
    assert (tmp_path / "result.json").read_text() == before


def test_a_results_text_is_printed_without_its_control_characters(capsys):
    backend = Backend(name=ESCAPE, reads_files=False)
    print_result(result(backend=backend, options=Options(compare_backends=True)))
    shown = capsys.readouterr().out
    assert ("]0;title" in shown, shown.replace("\n", "").isprintable()) == (True, True)


@pytest.mark.parametrize(("version", "is_told"), [("0.36.1", False), ("0.37.0", True)])
def test_a_version_that_was_never_tested_is_told(capsys, tmp_path, version, is_told):
    newer = replace(result().environment, engine_version=version)
    print_result(result().model_copy(update={"environment": newer}))
    note = f"has not been tested with vLLM {version}, only with 0.26, 0.35, 0.36."
    assert (note in capsys.readouterr().out) == is_told
