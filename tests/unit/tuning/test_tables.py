"""Finding what serves each token count, on simulated timings."""

import json
import time as clock
from dataclasses import replace

import pytest

from moetune import MoetuneError, Result
from moetune._kernel.benchmark import Failure
from moetune._kernel.candidate import OnBackend, Prepared
from moetune._kernel.config import Config
from moetune._output.html import render_report
from moetune._output.text import closing
from moetune._plugin.kernels import KERNELS
from moetune._plugin.kernels.kernel import Kernel
from moetune._plugin.table import read_tables
from moetune._records.headline import headline
from moetune._records.options import Lora, Options
from moetune._records.verdict import choose
from moetune._store.runs import open_store
from moetune._tuning.checkpoint import Checkpoint
from moetune._tuning.hooks import CUT_SHORT, SearchHooks
from moetune._tuning.shape import fingerprint
from moetune._tuning.tables import as_asked, is_whole, with_tables
from tests.benchmarkers import Simulated
from tests.samples import CUTLASS, H100, LAYER, SHAPE, SLOW, TILES, TRITON, environment, result

TOKENS = (1, 2, 4, 8, 16, 64)
AUTOTUNER = "its autotuner failed on every tactic of fused_moe"


def time(candidate, call):
    """Triton takes 100 and CUTLASS 90. The decode kernel takes 8 for each token, at its best."""
    if isinstance(candidate, Config):
        return 100
    if not candidate.kernel:
        return 90
    if call.tokens == 2 and call.held_out and call.skewed:
        return 110
    return 8 * call.tokens + len(dict(candidate.parameters).items() - TILES.items())


def untuned(backend, **options):
    whole = result(backend=backend, winner=None, options=Options(**options))
    (part,) = whole.shapes
    rows = tuple(part.rows[0].model_copy(update={"tokens": count}) for count in TOKENS)
    return whole.with_shapes([part.model_copy(update={"rows": rows, "standings": None})])


def tuned(backend=TRITON, benchmarker=None, hooks=None, **options):
    whole = untuned(backend, **{"decode_kernel": True} | options)
    benchmarker, hooks = benchmarker or Simulated(time), hooks or SearchHooks()
    part = with_tables(benchmarker, whole.shapes[0], whole.options, hooks)
    return Result.from_json(whole.with_shapes([part]).model_dump_json())


def test_a_kernel_serves_whole_ranges_but_only_where_it_passes_the_test(tmp_path):
    done = tuned()
    done.write(tmp_path)
    (table,) = read_tables(tmp_path)
    assert (table.device_name, table.layer, table.vllm) == (H100, LAYER, "0.35.0")
    # A tuned count of 2 lost under skew, and 3 is its neighbour. At 13 tokens, 104 is over 100.
    assert table.summary() == "decode at 1, 4-12"
    assert all(each.parameters == TILES for each in table.ranges)
    speedups = {1: 12.5, 2: 1, 4: 3.125, 8: 1.5625, 16: 1, 64: 1}
    assert done.shapes[0].table(None, plugin=True).speedups == speedups
    assert headline(choose(done)).endswith(
        "with the plugin. Without the plugin, nothing is faster."
    )
    assert "<td>100.0</td><td>8.0</td><td>12.500x</td>" in render_report(done)

    result().write(tmp_path)
    assert read_tables(tmp_path) == []


def test_no_range_goes_beyond_the_tokens_that_its_kernel_takes():
    benchmarker = Simulated(lambda candidate, call: 100 if candidate == SLOW else 50)
    (table,) = tuned(benchmarker=benchmarker).shapes[0].tables
    assert table.plugin.for_plugin(environment()).checked().summary() == "decode at 1-16"


def test_on_another_backend_it_needs_no_flag_and_is_timed_beside_that_backend():
    benchmarker = Simulated(time)
    done = tuned(CUTLASS, benchmarker)
    verdict, part = choose(done), done.shapes[0]
    assert (verdict.winner.setup.backend, verdict.winner.setup.kernels) == (None, ("decode",))
    assert part.table(None, plugin=True).speedups == {
        1: 11.25,
        2: 1,
        4: 2.8125,
        8: 1.4062,
        16: 1,
        64: 1,
    }
    assert part.table("triton", plugin=True).speedups[64] == 0.9
    classes = [each.plugin.experts_class for each in part.tables if each.plugin]
    assert (classes, len(done.plugin_files())) == (["CutlassExperts", "TritonExperts"], 2)
    pairs = {request.configs for request in benchmarker.requests if request.held_out}
    assert (OnBackend("cutlass"), OnBackend("triton", "decode", tuple(TILES.items()))) in pairs


def test_a_backend_gains_only_where_it_passes_the_test():
    def time(candidate, call):
        is_erratic = call.tokens == 64 and call.skewed
        return 100 if isinstance(candidate, Config) else 105 if is_erratic else 50

    done = tuned(
        benchmarker=Simulated(time), compare_backends=True, decode_kernel=False, kernels=False
    )
    assert done.shapes[0].table("cutlass").speedups == dict.fromkeys(TOKENS, 2) | {64: 1}
    assert done.shapes[0].standings.times["cutlass"][64] == pytest.approx(77.5, abs=0.01)


def test_a_new_kernel_takes_only_its_registration(monkeypatch):
    class Wide(Kernel):
        name, values = "wide", {"rows": (1, 2)}
        why_unfit = tolerance = lambda *args: None

        def space(self, layer, tokens):
            return [[{"rows": 1}, {"rows": 2}]]

    def with_wide(candidate, call):
        is_wide = getattr(candidate, "kernel", "") == "wide"
        return 100 / dict(candidate.parameters)["rows"] if is_wide else time(candidate, call)

    for name in KERNELS.keys() - {"decode"}:
        monkeypatch.delitem(KERNELS, name)
    monkeypatch.setitem(KERNELS, "wide", Wide())
    done = tuned(benchmarker=Simulated(with_wide), decode_kernel=False)
    served = done.shapes[0].tables[0].plugin.for_plugin(done.environment)
    assert served.checked().summary() == "decode at 1, 4-6; wide at 7-20, 57-80"


class Refusing(Simulated):
    def __init__(self, answer):
        super().__init__(time)
        self._answer = answer

    def prepare(self, backend):
        return self._answer


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"benchmarker": Refusing(Prepared(why_no_plugin="it has a bias"))}, "it has a bias"),
        ({"benchmarker": Refusing(Prepared(LAYER._replace(activation="x")._asdict()))}, "not x"),
        ({"benchmarker": Simulated(lambda c, call: 100 if c == SLOW else None)}, "ran: crashed"),
        ({"lora": Lora(max_loras=[1], ranks=[8])}, "LoRA"),
    ],
)
def test_where_it_cannot_run_the_tuning_stands_and_says_why(how, why):
    done = tuned(**how)
    assert why in done.shapes[0].tables[0].plugin.problem
    assert (done.plugin_files(), len(done.setups), why in render_report(done)) == ({}, 1, True)


@pytest.mark.parametrize("compare", [False, True])
def test_no_recommendation_comes_from_a_backend_whose_autotuner_failed(compare):
    done = tuned(CUTLASS, Refusing(Failure(AUTOTUNER)), compare_backends=compare)
    assert (choose(done).is_known, done.advice) == (False, None)
    assert not is_whole(done.shapes[0], done.options)
    said = " ".join(closing(done))
    assert f"is not known: {AUTOTUNER}." in said
    assert ("No backend is recommended: cutlass might win" in said) == compare


def test_kernels_that_fail_cost_few_trials_and_leave_the_files():
    def crashing(candidate, call):
        return time(candidate, call) if isinstance(candidate, Config) else None

    benchmarker = Simulated(crashing)
    (part,) = tuned(benchmarker=benchmarker, decode_kernel=False).shapes
    assert part.rows == untuned(TRITON).shapes[0].rows
    assert [each.plugin.problem for each in part.tables] == ["none of its kernels ran: crashed"]
    assert len({candidate for candidate, _ in benchmarker.trials} - {SLOW}) == len(KERNELS)


def test_kernels_and_backends_keep_to_the_time_limit():
    benchmarker, late = Simulated(time), SearchHooks(deadline=clock.monotonic())
    (part,) = tuned(benchmarker=benchmarker, hooks=late, compare_backends=True).shapes
    assert {candidate for candidate, _ in benchmarker.trials} == {SLOW}
    assert (part.warnings, part.standings.not_run) == (
        (CUT_SHORT,),
        {"cutlass": "the time limit was reached"},
    )


def test_a_killed_search_of_kernels_resumes_from_its_checkpoint():
    saved, first, second = [], Simulated(time), Simulated(time)

    def save(search, timings):
        saved.append(Checkpoint().searching(search, timings).model_dump_json())

    whole = tuned(benchmarker=first, hooks=SearchHooks(save=save))
    again = tuned(
        benchmarker=second, hooks=SearchHooks(resume=Checkpoint.from_json(saved[-1]).timings)
    )
    assert again.shapes == whole.shapes
    searched = [any(r.configs[0] != SLOW for r in each.requests) for each in (first, second)]
    assert searched == [True, False]


def test_an_earlier_tuning_is_reused_and_gets_only_the_tables_that_it_lacks(tmp_path):
    kinds = (Options(), Options(kernels=False), Options(decode_kernel=True))
    assert len({fingerprint(environment(), SHAPE, each) for each in kinds}) == 1
    done, store = tuned(), open_store(str(tmp_path))
    (part,) = done.shapes
    assert with_tables(None, part, done.options, SearchHooks()) == part
    assert as_asked(part, kinds[1]).tables == ()
    older = part.tables[0].plugin.model_copy(update={"source": "0.2.0"})
    stale = part.model_copy(
        update={"tables": (part.tables[0].model_copy(update={"plugin": older}),)}
    )
    assert not is_whole(as_asked(stale, done.options), done.options)

    store.keep(untuned(TRITON))
    store.keep(tuned().with_shapes([part.as_reused()]))
    assert store.find(part.fingerprint, replay=False).tables == part.tables


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plugin: plugin["ranges"][0]["parameters"].update({"up.rows": 4}), "does not match"),
        (lambda plugin: plugin["ranges"][0].update(last=2), "does not match"),
        (lambda plugin: plugin.update(source="another"), "does not match"),
        (lambda plugin: plugin["ranges"][0]["parameters"].update({"up.rows": 2**40}), "less than"),
        (lambda plugin: plugin["layer"].pop("hidden"), "no layer that it knows"),
    ],
)
def test_a_result_with_an_edited_table_is_refused(tmp_path, edit, message):
    body = json.loads(tuned().model_dump_json())
    edit(body["shapes"][0]["tables"][0]["plugin"])
    (tmp_path / "result.json").write_text(json.dumps(body))
    with pytest.raises(MoetuneError, match=message):
        Result.read(tmp_path / "result.json")


def test_a_set_ups_name_is_of_its_content_and_not_of_its_time_or_timings():
    def names(done):
        return [each.name for each in done.setups]

    done, slower = tuned(), tuned(benchmarker=Simulated(lambda *args: 2 * time(*args)))
    assert (names(done), len(set(names(done)))) == (names(slower), 2)
    upgraded = done.model_copy(
        update={"environment": replace(done.environment, engine_version="9")}
    )
    assert not set(names(upgraded.with_verifications({}))) & set(names(done))
    assert done.with_shapes([done.shapes[0].model_copy(update={"tables": ()})]).run != done.run
