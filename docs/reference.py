"""Write reference.md, beside this file, from the code's own declarations and docstrings.

Usage: make reference
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import click

import calibration
import guard
from calibration.checks import CHECKS
from calibration.config import Group
from calibration.graph.ops import OPERATORS
from guard.capture.recorder import Capture, CaptureSettings
from guard.cli import guard as top_command
from guard.cli.commands import COMMANDS, EXIT_CODES, Command
from guard.detection import verdicts
from guard.metrics import AUDIT_METRICS, SERVER_METRICS, Declaration
from guard.protocol.infer_types import EPS_PARAMETER, EXTRA_OUTPUTS_PARAMETER, IMAGE_INPUT
from guard.server.core.actions.fallback import FALLBACK

PAGE = Path(__file__).with_suffix(".md")
_SECTIONS = (
    *("Commands", "Shared options", "Exit codes", "Checks", "Inputs", "Outputs", "Metrics"),
    *("Python", "Operators"),
)
# What the help and the docstrings leave bare, and a page sets as code.
_CODE = re.compile(r"(`[^`]*`|(?<![\w-])--[a-z][\w-]*|\b(?:guard|GUARD|KSERVE)_\w+|\d+<=x<=[\d.]+)")


def render() -> str:
    """The whole page."""
    blocks = [
        "# Reference",
        "`make reference` generates this page from the code, so edit the code and not the page.",
        " · ".join(map(_link, _SECTIONS)),
        *_commands(),
        "## Exit codes",
        _table(["Code", "Meaning"], [(str(code), text) for code, text in EXIT_CODES.items()]),
        "## Checks",
        "Each of these checks on the data stops a run, with a message that gives the remedy. "
        "If it is a false alarm, give its name to `--accept`.",
        _table(
            ["Check", "What it found"],
            [(f"`{name}`", f"{text[0].upper()}{text[1:]}.") for name, text in CHECKS.items()],
        ),
        *_requests_and_replies(),
        *_metrics(),
        *_python(),
        *_operators(),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _commands() -> Iterator[str]:
    """Each command with its own parameters, and then once each those that several share."""
    contexts = {
        name: click.Context(
            top_command.commands[name], info_name=f"guard {name}", **top_command.context_settings
        )
        for name in COMMANDS
    }
    commands = {name: _command_of(context) for name, context in contexts.items()}
    sections = {name: commands[name].sections(context) for name, context in contexts.items()}
    takers: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in COMMANDS:
        for heading, rows in sections[name].items():
            for row in rows:
                takers[heading][row].append(name)

    yield "## Commands"
    yield "`guard COMMAND --help` prints the same text as a command's section here."
    summaries = [(_link(f"guard {name}"), each.summary) for name, each in COMMANDS.items()]
    yield _table(["Command", "What it does"], summaries)
    for name, command in commands.items():
        usage = " ".join(["guard", name, *command.collect_usage_pieces(contexts[name])])
        yield from (f"### guard {name}", f"`{usage}`", _prose(command.help or ""))
        yield _fenced("sh", command.example_lines())
        links = []
        for heading, rows in sections[name].items():
            if own := [row for row in rows if len(takers[heading][row]) == 1]:
                yield _table([heading, "Meaning"], [(f"`{term}`", text) for term, text in own])
            if shared := [term for term, text in rows if (term, text) not in own]:
                names = (re.findall(r"--[\w-]+", term) or [term] for term in shared)
                links.append(f"- {_link(heading)}: {_listed(n for each in names for n in each)}")
        if links:
            yield from ("It shares these with other commands:", "\n".join(links))

    yield "## Shared options"
    for heading in ("Arguments", *(group.value for group in Group)):
        if several := {row: names for row, names in takers[heading].items() if len(names) > 1}:
            yield f"### {heading}"
            yield _table(
                ["Name", "Meaning", "Commands"],
                [(f"`{term}`", text, ", ".join(names)) for (term, text), names in several.items()],
            )


def _command_of(context: click.Context) -> Command:
    if not isinstance(context.command, Command):
        raise TypeError(f"{context.info_name} has no examples or groups; give it cls=Command")
    return context.command


def _requests_and_replies() -> Iterator[str]:
    constants = _constants("guard.protocol.infer_types")
    constants |= _constants("guard.server.core.actions.fallback")
    yield "## Inputs"
    yield "A request to the server holds the model's own inputs, and may also use these names."
    yield _table(
        ["Name", "Kind", "Meaning"],
        [
            (IMAGE_INPUT, "input", constants["IMAGE_INPUT"]),
            (EPS_PARAMETER, "parameter", constants["EPS_PARAMETER"]),
            (EXTRA_OUTPUTS_PARAMETER, "parameter", constants["EXTRA_OUTPUTS_PARAMETER"]),
        ],
    )

    fields = {verdicts.PREFIX + each.name: each for each in _fields(verdicts.Verdicts)}
    usual = [(each.name, each.datatype, fields[each.name].text) for each in verdicts.GUARD_OUTPUTS]
    usual.append((FALLBACK.name, FALLBACK.datatype, constants["FALLBACK"]))
    datatypes = {verdicts.EXAMPLE: "the input's", **dict.fromkeys(verdicts.IN_WORDS, "BYTES")}
    yield "## Outputs"
    yield (
        "A reply holds the model's own outputs and these, which have the shape [rows] unless their "
        "meaning gives another. A request that names its outputs gets only those."
    )
    yield _table(["Output", "Type", "Meaning"], usual)
    yield (
        "A reply has the next ones only if its request names them, among its outputs or in the "
        f"parameter `{EXTRA_OUTPUTS_PARAMETER}`."
    )
    yield _table(
        ["Output", "Type", "Meaning"],
        [(n, datatypes.get(n, "BOOL"), fields[n].text) for n in verdicts.OPTIONAL_OUTPUTS],
    )


def _metrics() -> Iterator[str]:
    captured = [
        Declaration(sample.name, family.type, family.documentation, tuple(sample.labels))
        for family in Capture(CaptureSettings(Path()), ["model"]).collect()
        for sample in family.samples
    ]
    yield "## Metrics"
    for sentence, metrics in (
        ("The server exports these at `/metrics`, and each counter starts at 0.", SERVER_METRICS),
        ("With `--capture`, it also exports these.", captured),
        (
            "`guard audit --metrics-file` writes these. The server exports them if that file lies "
            "directly in its `--capture` folder.",
            AUDIT_METRICS,
        ),
    ):
        yield sentence
        yield _table(
            ["Metric", "Type", "Labels", "Meaning"],
            [(each.name, each.type, _listed(each.labels), each.meaning) for each in metrics],
        )


def _python() -> Iterator[str]:
    yield "## Python"
    yield "These names are the public interface, and every other module is internal."
    for package in (guard, calibration):
        # Functions come before the classes that they return.
        for name in sorted(package.__all__, key=lambda name: not name[0].islower()):
            member = inspect.unwrap(getattr(package, name))
            yield f"### `{package.__name__}.{name}`"
            if inspect.isclass(member):
                yield from _class(member)
            elif inspect.isfunction(member):
                node = _definition(member)
                yield _signature(f"{package.__name__}.{name}", node)
                yield _prose(ast.get_docstring(node) or "")
                yield _keywords(name, node, getattr(package, name))
            else:
                yield "The installed release, as a string."


def _keywords(name: str, node: ast.FunctionDef, function: Any) -> str:
    own = {each.arg for each in (*node.args.args, *node.args.kwonlyargs)}
    settings = [each for each in inspect.signature(function).parameters if each not in own]
    command = _link(f"guard {name.replace('_', '-')}")
    return f"The other keywords mean the same as the flags of {command}: {_listed(settings)}."


def _class(kind: type) -> Iterator[str]:
    node = _definition(kind)
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    if kind is guard.Client:  # The other constructors take internal types, or just the fields.
        yield _signature(kind.__name__, next(each for each in methods if each.name == "__init__"))
    yield _prose(ast.get_docstring(node) or "")
    public = [each for each in methods if not each.name.startswith("_")]
    properties = [each for each in public if isinstance(getattr(kind, each.name), property)]
    fields = _fields(kind) + [
        _Attribute(each.name, _source(each.returns), ast.get_docstring(each) or "")
        for each in properties
    ]
    if fields:
        yield _table(
            ["Field", "Type", "Meaning"],
            [(f"`{name}`", type_ and f"`{type_}`", text) for name, type_, text in fields],
        )
    for method in (each for each in public if each not in properties):
        yield f"#### `{kind.__name__}.{method.name}`"
        yield _signature(f"{kind.__name__}.{method.name}", method)
        yield _prose(ast.get_docstring(method) or "")


def _operators() -> Iterator[str]:
    domains = defaultdict(list)
    for operator in sorted(OPERATORS):
        domain, _, name = operator.rpartition(".")
        domains[domain or "ai.onnx"].append(name)
    yield "## Operators"
    yield (
        "Calibration has derivatives for these ONNX operators. Only those between the input and "
        "the class scores matter."
    )
    yield _table(["Domain", "Operators"], [(f"`{d}`", ", ".join(n)) for d, n in domains.items()])


class _Attribute(NamedTuple):
    name: str
    type: str
    text: str


def _fields(kind: type) -> list[_Attribute]:
    """The public attributes that a class or its bases declare, or that its constructor sets."""
    found: list[_Attribute] = []
    for base in (each for each in kind.__mro__ if each.__module__ != "builtins"):
        body = _definition(base).body
        found += _attributes(body)
        for node in (n for n in body if isinstance(n, ast.FunctionDef) and n.name == "__init__"):
            found += [
                each._replace(name=each.name.removeprefix("self."))
                for each in _attributes(node.body)
                if each.name.startswith("self.")
            ]
    return [each for each in found if each.name[0] != "_" and not each.text.startswith("Internal")]


def _constants(module: str) -> dict[str, str]:
    """The docstring of each of a module's constants."""
    tree = ast.parse(inspect.getsource(import_module(module)))
    return {each.name: each.text for each in _attributes(tree.body)}


def _attributes(statements: list[ast.stmt]) -> Iterator[_Attribute]:
    """Each assignment, with the docstring that follows it."""
    for statement, following in zip_longest(statements, statements[1:]):
        match following:
            case ast.Expr(value=ast.Constant(value=str(text))):
                pass
            case _:
                text = ""
        match statement:
            case ast.AnnAssign(target=target, annotation=annotation):
                yield _Attribute(_source(target), _source(annotation), text)
            case ast.Assign(targets=[target]):
                yield _Attribute(_source(target), "", text)


def _definition(member: Any) -> Any:
    """The syntax tree of a class or function. Unlike its repr, no library's version changes it."""
    return ast.parse(inspect.getsource(member)).body[0]


def _source(node: ast.AST | None) -> str:
    return "" if node is None else ast.unparse(node)


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = node.args

    def spelt(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + ("" if default is None else f" = {ast.unparse(default)}")

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parts = [p for p in map(spelt, arguments.args, defaults) if p not in ("self", "cls")]
    if arguments.kwonlyargs:
        parts += ["*", *map(spelt, arguments.kwonlyargs, arguments.kw_defaults)]
    if arguments.kwarg:
        parts.append(f"**{arguments.kwarg.arg}")
    end = ")" if node.name == "__init__" else f") -> {_source(node.returns)}"
    line = f"{name}({', '.join(parts)}{end}"
    lines = [line] if len(line) <= 88 else [f"{name}(", *(f"    {p}," for p in parts), end]
    return _fenced("text", lines)


def _fenced(language: str, lines: Iterable[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def _link(heading: str) -> str:
    return f"[{heading}](#{heading.lower().replace(' ', '-')})"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _prose(text: str) -> str:
    """Plain text as Markdown, with flags, variables and the guard's names set as code."""
    return _CODE.sub(lambda found: f"`{found[0].strip('`')}`", text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        flat = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(flat)} |"

    body = (line(map(_prose, row)) for row in rows)
    return "\n".join([line(header), "|" + "---|" * len(header), *body])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
