"""Holds moetune's reading of flags against the engines' own parsers."""

import pytest

from moetune._formats.arguments import Kind, Role
from moetune._formats.engines import ENGINES
from moetune._planning.flag_parser import TAKES_VALUE, find_spelling, flags_of
from moetune._planning.server_args import ServerArgs
from tests.fuzzing import seeded

COUNT = 25 * seeded.max_examples


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def theirs(in_vllm, engine):
    return in_vllm("ask_parser.py", engine, str(COUNT))[0]


def is_same(flag, ours, value):
    if flag.kind in (Kind.SWITCH, Kind.PRESENCE):
        return bool(ours) == (value is not None and value is not False)
    if isinstance(value, list):
        return set(ours.split(",")) == set(value)
    text = f"{value:g}" if isinstance(value, float) else str(value)
    # vLLM turns these words into other values.
    is_converted = (ours, value) in (("none", 0), ("auto", None))
    return ours == text or is_converted or (ours == flag.default and value is None)


def test_what_is_read_of_a_line_is_what_the_engine_reads(theirs, engine):
    listed, wrong, known = ENGINES[engine].arguments.by_name, [], 0
    (model,) = flags_of(engine, Role.MODEL)
    for words, values in theirs["lines"]:
        args = ServerArgs.of_command([engine, "serve", *words], engine)
        if str(values[model.name]).startswith("Qwen/"):  # Another flag has taken the model's name.
            continue
        for name, value in values.items():
            if (flag := listed[name]).kind is Kind.OPAQUE or (flag is model and not args.model):
                continue
            ours = args.values.get(name, flag.default if args.is_complete else None)
            is_default = ours == flag.default and value == theirs["plain"][name]
            if not (ours is None or is_default or is_same(flag, ours, value)):
                wrong.append((" ".join(words), name, ours, value))
        known += bool(args.model) and not args.unknown()
    assert wrong == []
    # A reader that knew nothing would pass the above.
    assert known > len(theirs["lines"]) * 0.6 > COUNT / 10


def test_each_spelling_means_the_same_flag_and_has_the_same_default(theirs, engine):
    listed, spellings = ENGINES[engine].arguments, theirs["spellings"]
    assert set(theirs["plain"]) == set(listed.by_name) - {"config"}
    meant = {spellings[name.partition(".")[0]][0] for name in listed.by_name}
    for name, (dest, takes_value) in spellings.items():
        found = find_spelling(engine, name) if len(name) > 3 else name
        ours = listed.spellings.get(found, [None])[0]
        assert (ours and spellings[ours][0]) == (dest if dest in meant else None), name
        assert takes_value or not TAKES_VALUE.fullmatch(name), name
    for flag in (each for each in listed.flags if each.default and "." not in each.name):
        assert is_same(flag, flag.default, theirs["plain"][flag.name]), flag
