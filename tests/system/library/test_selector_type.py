"""`devsel.Selector` as the type of an option, in the real libraries."""

import argparse
import pickle
from typing import Annotated

import pytest

import devsel
from rig import supplies

BAD, ADVICE = "cuda:3-1", "the range runs backwards"


def library(name):
    supplies.require_module(name)
    return __import__(name)


@pytest.mark.parametrize(
    ("given", "text"), [(" CUDA:1 ", " CUDA:1 "), (3, "3"), ("xpu:99", "xpu:99")]
)
def test_it_is_the_text_as_it_was_given(given, text):
    selector = pickle.loads(pickle.dumps(devsel.Selector(given)))
    assert (type(selector), selector, isinstance(selector, str)) == (devsel.Selector, text, True)


@pytest.mark.parametrize("given", [BAD, "", None, True, 1.5, ["cuda:0"]], ids=repr)
def test_anything_else_is_a_selector_error_that_can_be_sent(given):
    with pytest.raises(devsel.SelectorError) as caught:
        devsel.Selector(given)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_argparse(capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", type=devsel.Selector, default="auto")
    assert type(parser.parse_args([]).device) is devsel.Selector
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--device", BAD])
    assert f"argument --device: {ADVICE}" in capsys.readouterr().err


def check_command(runner, command):
    assert runner.invoke(command, ["--device", "cuda:1"]).output == "Selector cuda:1\n"
    refusal = runner.invoke(command, ["--device", BAD])
    assert (refusal.exit_code, ADVICE in refusal.output) == (2, True), refusal.output


@pytest.mark.frameworks
def test_click():
    click = library("click")
    from click.testing import CliRunner

    @click.command()
    @click.option("--device", type=devsel.Selector, default="auto")
    def main(device):
        print(type(device).__name__, device)

    check_command(CliRunner(), main)


@pytest.mark.frameworks
@pytest.mark.parametrize("parser", [None, devsel.Selector])
def test_typer(parser):
    typer = library("typer")
    from typer.testing import CliRunner

    app = typer.Typer()

    @app.command()
    def main(device: Annotated[devsel.Selector, typer.Option(parser=parser)] = "auto"):
        print(type(device).__name__, device)

    check_command(CliRunner(env={"COLUMNS": "200"}), app)


@pytest.mark.frameworks
def test_pydantic():
    pydantic = library("pydantic")

    class Settings(pydantic.BaseModel):
        device: devsel.Selector

    settings = Settings.model_validate_json('{"device": 1}')
    assert (type(settings.device), settings.model_dump_json()) == (
        devsel.Selector,
        '{"device":"1"}',
    )
    assert Settings.model_json_schema()["properties"]["device"]["type"] == "string"
    with pytest.raises(pydantic.ValidationError, match=ADVICE):
        Settings(device=BAD)


def test_none_of_those_is_imported_for_it(on):
    code = "import sys, devsel; devsel.Selector('0'); print(*sys.modules)"
    modules = {name.partition("_")[0] for name in on("none").python(code).stdout.split()}
    assert modules.isdisjoint(("click", "typer", "pydantic"))
