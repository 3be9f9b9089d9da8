"""The help of `guard` and of each command, and what printing it imports."""

import re
import shlex
import sys

import click
import pytest

from guard.cli import guard as commands_of_guard
from guard.cli.commands import COMMANDS, HEADINGS
from support.running import run

HEAVY = {"torch", "pandas", "scipy", "onnx", "onnxruntime", "grpc", "PIL"}


def imported_by(*lines):
    """The exit codes of these command lines in one new process, and the modules it then has."""
    script = f"""
import sys
from guard.cli import main
codes = []
for line in {lines!r}:
    try:
        main(line.split())
    except SystemExit as stop:
        codes.append(stop.code)
print(*codes)
print(*sys.modules)
"""
    *_, codes, modules = run(sys.executable, "-c", script).stdout.splitlines()
    return set(map(int, codes.split())), set(modules.split())


def test_the_list_of_commands_imports_none_of_them():
    codes, modules = imported_by("--help", "--version")
    assert codes == {0}
    assert not modules & {"numpy", "calibration", *(each.module for each in COMMANDS.values())}


def test_a_commands_help_imports_no_heavy_library():
    codes, modules = imported_by(*(f"{name} --help" for name in COMMANDS))
    assert codes == {0}
    assert modules >= {each.module for each in COMMANDS.values()}
    assert not modules & HEAVY


def test_a_usage_error_imports_no_heavy_library():
    codes, modules = imported_by(
        *(f"{name} --no-such-flag" for name in COMMANDS),
        "calibrate m.onnx x.npy -o bundle",
        "verify m.onnx x.npy --eps -1 -o rows.csv",
        "robust-accuracy m.onnx x.npy",
        "margins m.onnx x.npy --radius 1 -o rows.csv",
        "audit bundle x.npy --limit 0",
    )
    assert codes == {2}
    assert not modules & HEAVY


def test_commands_are_listed_under_headings_with_whole_summaries(guard):
    expected = [
        f"{heading}: " + " ".join(f"{name} {each.summary}" for name, each in listed.items())
        for heading, listed in HEADINGS.items()
    ]
    assert " ".join(expected) in " ".join(guard("--help")[1].split())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_the_summary_and_every_flag_with_the_common_ones_first(guard, name):
    text = guard(name, "--help")[1]
    assert COMMANDS[name].summary in " ".join(text.split())
    options = [each for each in commands_of_guard.commands[name].params if is_shown_flag(each)]
    listed = " ".join(re.findall(r"^  (-.*)", text.partition("\nCommon options:")[2], re.M))
    assert set(re.findall(r"--[\w-]+", listed)) == {
        flag for each in options for flag in (*each.opts, *each.secondary_opts) if flag != "-o"
    }
    assert sum(each.group.name == "COMMON" for each in options) <= 10
    for option in options:
        assert re.fullmatch(r"[A-Z].*\.(  \[default: .*\])?", option.help), option.name


def is_shown_flag(parameter):
    return isinstance(parameter, click.Option) and not parameter.hidden


@pytest.mark.parametrize("name", COMMANDS)
def test_each_printed_example_parses(guard, name):
    printed = re.search(r"\nExamples?:\n(.*?)(\n\n|$)", guard(name, "--help")[1], re.S)[1]
    lines = [shlex.split(line, comments=True) for line in printed.replace("\\\n", "").splitlines()]
    examples = list(filter(None, lines))
    command = commands_of_guard.commands[name]
    assert examples == [shlex.split(each) for each in command.examples.values()]
    for program, called, *arguments in examples:
        assert (program, called) == ("guard", name)
        command.make_context(name, arguments, **commands_of_guard.context_settings)
