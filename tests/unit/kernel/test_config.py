from hypothesis import given
from hypothesis import strategies as st

from moetune._kernel.config import Config, ConfigByTokens

configs = st.builds(Config, st.sampled_from([16, 32, 64]), *[st.just(1)] * 5, st.just(()))
counts = st.integers(1, 200)
tables = st.dictionaries(counts, configs, min_size=1)
step_functions = st.builds(
    lambda first, rest: ConfigByTokens.of(sorted((rest | {1: first}).items())), configs, tables
)


def look_up(table, tokens):
    return table[min(sorted(table), key=lambda key: abs(key - tokens))]


@given(step_functions, st.sets(counts, min_size=1))
def test_a_file_gives_exactly_its_step_function(by_tokens, keys):
    table = by_tokens.table(keys)
    assert keys <= table.keys()
    assert all(look_up(table, tokens) == by_tokens.at(tokens) for tokens in range(1, 260))


@given(tables)
def test_a_files_own_step_function_needs_no_further_keys(table):
    assert ConfigByTokens.nearest(table).table(table) == table


@given(step_functions, counts, st.integers(0, 50), configs)
def test_replacing_a_range_changes_nothing_outside_it(by_tokens, first, length, config):
    new = by_tokens.replace(first, first + length, config)
    for tokens in range(1, 300):
        inside = first <= tokens <= first + length
        assert new.at(tokens) == (config if inside else by_tokens.at(tokens))


def test_further_keys_of_the_engines_choice_are_kept():
    settings = Config(16, 64, 128, 1, 4, 4).settings() | {"num_ctas": 1}
    assert Config.from_settings(settings).settings() == settings
