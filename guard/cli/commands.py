"""The list of commands, their exit codes, and the layout of their help.

`guard --help` is printed from this list alone, so this module imports no command and no numpy.
"""

import inspect
import re
import textwrap
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import click

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
EXIT_CODES = {
    DONE: "The command finished.",
    FAILED: "A gate or an audit failed.",
    BAD_INPUT: "The input or the usage was wrong. One line gives the cause and the remedy.",
    INTERRUPTED: "The command was interrupted.",
}
_EXAMPLE_WIDTH = 76


class Listing(NamedTuple):
    """A command's line in `guard --help`, and the module that defines the command."""

    module: str  # The command is the function of its own name there, with _ for -.
    summary: str


# Each heading of `guard --help` with its commands, in the order in which one uses them.
HEADINGS = {
    "Try it": {
        "demo": Listing("calibration.cli.demo", "Train, calibrate, serve and attack a small model.")
    },
    "Calibrate a model": {
        "tolerances": Listing(
            "calibration.cli.tolerances",
            "Draft a file that says how far each column of a table may be off.",
        ),
        "calibrate": Listing(
            "calibration.cli.calibrate",
            "Calibrate a flag for a model's brittle predictions, and write a bundle to serve.",
        ),
    },
    "Flag predictions": {
        "serve": Listing(
            "guard.cli.serve", "Serve bundles over gRPC and REST, with a flag on every prediction."
        ),
        "predict": Listing(
            "calibration.cli.scoring", "Send data to a running server, and write each row's flag."
        ),
        "score": Listing(
            "calibration.cli.scoring", "Flag each row of a data set of any size, without a server."
        ),
    },
    "Check a model in production": {
        "review": Listing(
            "calibration.cli.review", "Show the flagged inputs that a server kept for review."
        ),
        "audit": Listing(
            "calibration.cli.audit", "Measure how many brittle rows a bundle flags on new data."
        ),
        "compare": Listing(
            "calibration.cli.compare", "Attack two bundles on the same data, and say what changed."
        ),
    },
    "Measure robustness": {
        "margins": Listing(
            "calibration.cli.margins", "Measure how far each row lies from the decision boundary."
        ),
        "verify": Listing(
            "calibration.cli.verify", "Prove each row robust, or find an adversarial example."
        ),
        "robust-accuracy": Listing(
            "calibration.cli.robust_accuracy",
            "Estimate a model's robust accuracy by attacking a part of the data.",
        ),
    },
}
COMMANDS = {name: listing for listed in HEADINGS.values() for name, listing in listed.items()}


class Argument(click.Argument):
    """A positional argument with a description for the help."""

    def __init__(self, *arguments: Any, meaning: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.meaning = meaning


class Option(click.Option):
    """A flag under a heading of the help.

    The heading is the value of `group`, and headings come in the order of their enum.
    """

    def __init__(self, *arguments: Any, group: Enum, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.group = group


class Command(click.Command):
    """A command whose help has its summary, its docstring, examples, and its flags in groups.

    `examples` maps a sentence that names a task to the command line that does it.
    """

    def __init__(
        self, name: str, *, help: str, examples: Mapping[str, str], **settings: Any
    ) -> None:
        text = f"{COMMANDS[name].summary}\n\n{inspect.cleandoc(help)}"
        super().__init__(name, help=text, **settings)
        self.examples = examples

    def example_lines(self) -> list[str]:
        """The examples as a shell script, with long commands continued before a flag."""
        lines = []
        for task, command in self.examples.items():
            start, *flags = re.split(" (?=-)", command)
            lines += [f"# {task}", start]
            for flag in flags:
                if len(f"{lines[-1]} {flag} \\") > _EXAMPLE_WIDTH:
                    lines[-1:] = [f"{lines[-1]} \\", " "]
                lines[-1] += f" {flag}"
        return lines

    def sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        """Each heading, with the spelling and the description of each parameter under it."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for argument in (each for each in self.params if isinstance(each, Argument)):
            row = argument.human_readable_name, argument.meaning
            sections.setdefault("Arguments", []).append(row)
        options = [each for each in self.params if isinstance(each, Option)]
        for option in sorted(options, key=lambda each: _place(each.group)):
            if record := option.get_help_record(context):
                sections.setdefault(option.group.value, []).append(record)
        return sections

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        for paragraph in (self.help or "").split("\n\n"):
            formatter.write(f"\n{_filled(paragraph, formatter.width, indent=2)}\n")
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            formatter.write("".join(f"  {line}\n" for line in self.example_lines()))
        for heading, rows in self.sections(ctx).items():
            with formatter.section(heading):
                for spelling, text in rows:
                    formatter.write(f"  {spelling}\n{_filled(text, formatter.width, indent=6)}\n")


def _place(group: Enum) -> int:
    return list(type(group)).index(group)


def _filled(text: str, width: int, indent: int) -> str:
    """Wrap a paragraph. Click's own wrapping would split the names of flags at their hyphens."""
    margin = " " * indent
    return textwrap.fill(
        text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
    )
