"""The reference lists what the code has, and the other pages name nothing that it lacks."""

import inspect
import re
import runpy
from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import calibration
import guard as runtime
from calibration.checks import CHECKS
from calibration.graph.ops import OPERATORS
from guard import Client
from guard.cli import guard as commands_of_guard
from guard.cli.commands import COMMANDS
from guard.detection.verdicts import OPTIONAL_OUTPUTS
from support.bundles import NO_CHECKS
from support.forests import stumps
from support.graphs import save
from support.outside import ROOT
from support.running import eventually, fetch, serving

REFERENCE = ROOT / "docs/reference.md"
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Not a family such as --upstream-*, nor a flag with a dot, as Prometheus has them.
FLAG = r"(?<![\w-])--[a-z][\w-]*(?![\w*-]|\.\w)"
# Flags that the manual gives to other programs, such as curl and Docker.
OTHER_PROGRAMS_FLAGS = {"--data-binary", "--detach", "--rm"}


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def section(heading):
    return REFERENCE.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows_of(text):
    """The cells of each table row that starts with a name in backticks."""
    lines = re.findall(r"^\| (`.*) \|$", text, re.M)
    return [[cell.strip("`") for cell in line.split(" | ")] for line in lines]


def flags_of(command):
    shown = (each for each in command.params if not getattr(each, "hidden", False))
    return {f for each in shown for f in (*each.opts, *each.secondary_opts) if f.startswith("--")}


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", without_code(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current():
    rendered = runpy.run_path(str(ROOT / "docs/reference.py"))["render"]()
    is_current = REFERENCE.read_text("utf-8") == rendered
    assert is_current, "docs/reference.md differs from the code; run `make reference`"


def test_the_reference_describes_everything_that_it_lists():
    assert [name for name, *cells in rows_of(REFERENCE.read_text("utf-8")) if not cells[-1]] == []


def test_no_two_headings_of_the_reference_share_an_anchor():
    assert len(anchors_of(REFERENCE)) == len(set(anchors_of(REFERENCE)))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_of_a_command_is_described_once(name):
    own = section("Commands").split(f"### guard {name}\n")[1].split("\n### ")[0]
    shared = [row for row in rows_of(section("Shared options")) if name in row[2].split(", ")]
    described = [flag for row in rows_of(own) + shared for flag in re.findall(FLAG, row[0])]
    assert sorted(described) == sorted(flags_of(commands_of_guard.commands[name]))
    linked = re.findall(FLAG, own.partition("with other commands:")[2])
    assert sorted(linked) == sorted(flag for row in shared for flag in re.findall(FLAG, row[0]))


def test_the_reference_has_every_check_and_operator():
    assert [row[0] for row in rows_of(section("Checks"))] == list(CHECKS)
    listed = [
        name if domain == "ai.onnx" else f"{domain}.{name}"
        for domain, names in rows_of(section("Operators"))
        for name in names.split(", ")
    ]
    assert sorted(listed) == sorted(OPERATORS)


@pytest.mark.parametrize("package", [runtime, calibration], ids=lambda package: package.__name__)
def test_the_reference_has_every_public_name(package):
    entries = dict(re.findall(r"^### `(\S+)`(.*?)(?=^### |\Z)", section("Python"), re.M | re.S))
    for name in package.__all__:
        entry, member = entries[f"{package.__name__}.{name}"], getattr(package, name)
        parts = []
        if inspect.isfunction(member):
            parts = [*inspect.signature(member).parameters]
        elif inspect.isclass(member):
            declared = fields(member) if is_dataclass(member) else ()
            parts = [*vars(member), *(each.name for each in declared)]
        internal = {"why_uncovered", "found", "logits"} if name == "Verdicts" else set()
        public = {part for part in parts if not part.startswith("_")} - internal
        assert public <= set(re.findall(r"(\w+)[`:]", entry)), name


@pytest.mark.slow
def test_the_reference_lists_the_outputs_and_metrics_of_a_real_server(guard, tmp_path):
    """A table model of trees, with a capture and an audit by segment, has all of them."""
    rng, bundle, capture = np.random.default_rng(0), tmp_path / "trees", tmp_path / "capture"
    table = pd.DataFrame({"age": rng.uniform(18, 70, 1000), "income": rng.normal(size=1000)})
    model = save(stumps(2, "BRANCH_LEQ", [(0, 45.5, -2, 2)]), tmp_path)
    calibration.calibrate(model, table[:600], eps=3, score_type="logit", out=bundle, **NO_CHECKS)
    table[600:].to_csv(later := tmp_path / "later.csv", index=False)
    capture.mkdir()
    guard("audit", bundle, later, "--segments", "age", "--metrics-file", capture / "audit.prom")

    with (
        serving(bundle, "--capture", capture, "--allow-examples") as server,
        Client(server.grpc) as client,
    ):
        replied = client.predict(table[:5], outputs=OPTIONAL_OUTPUTS).tensors()
        eventually(lambda: "guard_audit_failed{" in fetch(f"http://{server.metrics}/metrics"))
        scraped = fetch(f"http://{server.metrics}/metrics")

    outputs = {row[0] for row in rows_of(section("Outputs"))}
    assert {name for name in replied if name.startswith("guard_")} == outputs - {"guard_fallback"}
    exported = {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in text_string_to_metric_families(scraped)
    }
    assert exported == {
        name: (kind, set(labels.split("`, `")))
        for name, kind, labels, _ in rows_of(section("Metrics"))
    }


@named([*MANUAL, ROOT / "CHANGELOG.md"])
def test_links_and_images_lead_somewhere(page):
    targets = re.findall(r'(?:\]\(|\b(?:src|srcset|href)=")([^)"\s]+)', without_code(page))
    broken = []
    for target in (each for each in targets if not re.match("https?://", each)):
        path, _, anchor = target.partition("#")
        file = page.parent / (path or page.name)
        if not file.exists() or (anchor and anchor not in anchors_of(file)):
            broken.append(target)
    assert broken == []


@named(MANUAL)
def test_every_flag_that_a_page_names_exists(page):
    ours = {"--help", "--version"}.union(*map(flags_of, commands_of_guard.commands.values()))
    text = page.read_text("utf-8")
    assert set(re.findall(FLAG, text)) - ours - OTHER_PROGRAMS_FLAGS == set()
    in_blocks = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.S)).replace("\\\n", " ")
    for name, rest in re.findall(r"^guard ([a-z][\w-]*)([^#|&\n]*)", in_blocks, re.M):
        assert set(re.findall(FLAG, rest)) <= {
            "--help",
            *flags_of(commands_of_guard.commands[name]),
        }


@named(MANUAL)
def test_every_output_metric_and_variable_that_a_page_names_exists(page):
    listed = rows_of(section("Inputs") + section("Outputs") + section("Metrics"))
    known = {name for name, *_ in listed}
    known |= {
        f"{name}_{series}"
        for name, kind, *_ in listed
        for series in ("bucket", "sum", "count")
        if kind == "histogram"
    }
    known |= {each.envvar for each in commands_of_guard.commands["serve"].params}
    # The parameters of ModelConfig are for our own client, and are not in the reference.
    known |= set(re.findall(r'"(guard_\w+)"', (ROOT / "guard/protocol/description.py").read_text()))
    names = re.findall(r"(?<![\w:-])(?:guard|GUARD)_\w+\b(?!\*)", page.read_text("utf-8"))
    assert set(names) - known == set()


def test_every_page_that_the_code_or_the_deployment_names_exists():
    folders = [ROOT / name for name in ("guard", "calibration", "deploy", "benchmarks")]
    kinds = {".py", ".html", ".yml", ".yaml", ".json", ".md"}
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in kinds]
    mentions = {
        (str(file.relative_to(ROOT)), page, anchor)
        for file in (*files, ROOT / "Dockerfile", ROOT / "Makefile", ROOT / "pyproject.toml")
        for page, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text("utf-8"))
    }
    assert mentions
    assert {
        (file, page, anchor)
        for file, page, anchor in mentions
        if not (ROOT / page).exists() or anchor not in ("", *anchors_of(ROOT / page))
    } == set()


def test_the_manual_stays_short():
    pages = sorted((ROOT / "docs").glob("*.md"))
    written = [ROOT / "README.md", *(page for page in pages if page.name != "reference.md")]
    assert len(pages) <= 12
    assert sum(len(page.read_text().split()) for page in written) <= 20_000
