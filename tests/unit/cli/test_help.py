import pytest
import typer

from moetune._cli.app import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", [name for name, each in COMMANDS.items() if not each.hidden])
def test_help_fits_80_columns_with_whole_option_names(moetune, name):
    shown = moetune(name, "--help", COLUMNS="80").stdout
    options = {o for each in COMMANDS[name].params for o in (*each.opts, *each.secondary_opts)}
    assert max(map(len, shown.splitlines())) <= 80
    assert {each for each in options if each.startswith("--")} <= set(shown.split())
