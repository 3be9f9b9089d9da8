"""From a tolerances file, the flags, a bundle or the data alone to the stored threat model."""

import tomllib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import calibration
from calibration.config import CalibrateSettings, ProblemSettings, VerifySettings
from calibration.inputs.base_config import BaseConfig, resolve
from calibration.inputs.comparable import check_comparable
from calibration.inputs.opening import open_model_and_data
from calibration.inputs.preprocessing import fit_preprocessing
from calibration.report.threats import on_columns, on_relations, threat_in_words
from calibration.sources.opening import open_model
from guard import GuardError
from guard.bundle.columns import Tolerance
from guard.bundle.relations import OneHot
from support.bundles import PLAIN
from support.docs import code_block
from support.forests import stumps
from support.graphs import linear_model, save
from support.tables import applicants, scorecard

REGIONS = ("region_north", "region_south", "region_west")
RULES = """
default = "fixed"
max_changed = 2
constraints = ["Loan_Amount <= 20 * income"]
[columns]
"loan amount" = { by = 500, step = 100, max = 50000 }
income = { by = "5%", at_least = 50 }
age = { up = 2 }
region = { moves = [["north", "region_south"], { from = "west", to = "north" }] }
state = { moves = [[0, 3]] }
[derived]
ratio = "`loan amount` / Income"
"""


def loans(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "loan amount": rng.integers(10, 400, rows) * 100,
            "income": rng.uniform(2000, 9000, rows).round(2),
            "age": rng.integers(18, 70, rows),
            "balance": rng.normal(size=rows),
            "state": rng.integers(0, 5, rows),
            "has_car": rng.integers(0, 2, rows),
        }
    )
    frame[list(REGIONS)] = np.eye(3, dtype=int)[rng.integers(0, 3, rows)]
    return frame.assign(ratio=frame["loan amount"] / frame["income"])


LOANS = loans()
PARTS = LOANS.drop(columns="ratio")


def linear_for(frame, folder):
    spread = frame.std().replace(0, 1).to_numpy()
    weight = np.c_[1 / spread, -1 / spread] / 4
    return save(linear_model(weight, -frame.mean().to_numpy() @ weight), folder)


def stump(folder, width, feature, mode="BRANCH_EQ", values=(1, 3)):
    """Two trees that each test `feature`."""
    model = stumps(width, mode, [(feature, value, 3, -1) for value in values])
    return save(model, folder, "trees.onnx")


@pytest.fixture
def fit(tmp_path):
    """The stored threat model, with each column's parts by its name, and the alarms."""

    def run(frame, text=None, model=None, kind=None, **keywords):
        if text is not None:
            keywords["tolerances"] = tmp_path / "t.toml"
            keywords["tolerances"].write_text(text, "utf-8-sig")
        model = model or linear_for(frame, tmp_path)
        kind = kind or (VerifySettings if "eps" in keywords else ProblemSettings)
        settings, base = resolve(kind, model, keywords)
        opened = (base and base.model_bundle) or open_model(model, False)
        file, dataset = open_model_and_data(opened, frame, settings, base)
        stored, alarms, warnings = fit_preprocessing(file, dataset, settings, base)
        names = list(map(stored.feature_name, range(stored.row_shape[0])))
        table, scale, bounds = (
            dict(zip(names, each or [usual] * len(names), strict=True))
            for each, usual in (
                (stored.table, None),
                (stored.scale, 1),
                (stored.feature_bounds, (None, None)),
            )
        )
        alarms = dict(filter(None, alarms))
        return SimpleNamespace(**locals())

    return run


# The file


def test_each_kind_of_entry_is_stored_in_the_models_own_names(fit):
    found = fit(LOANS, RULES)
    table, relations = found.table, found.stored.relations
    assert (found.scale["loan amount"], table["loan amount"].tolerance) == (500, None)
    assert (table["loan amount"].step, found.bounds["loan amount"]) == (100, (0, 50000))
    assert table["income"].tolerance == Tolerance(50, 50, 0.05, 0.05)
    assert table["age"].tolerance == Tolerance(down=0, up=2)
    assert table["age"].integer
    assert found.scale["income"] > 0
    assert (table["state"].moves, table["state"].category_cost) == (((0, 3), (3, 0)), 1)
    assert [found.scale[name] for name in ("balance", "state", "ratio", *REGIONS)] == [0] * 6
    assert relations.one_hot == (OneHot("region", REGIONS, False, 1, ((0, 1), (1, 0), (2, 0))),)
    assert relations.derived == (("ratio", "`loan amount` / income"),)
    assert relations.constraints == ("`loan amount` <= 20 * income",)
    assert relations.max_changed == 2
    assert (found.bounds["ratio"], table["ratio"].integer) == ((None, None), False)
    assert not found.alarms
    assert fit(LOANS, tolerances=tomllib.loads(RULES)).stored == found.stored


def test_the_docs_example_gives_the_sentences_that_they_show(fit):
    text = code_block("docs/tables.md", "toml", "max_changed")
    shown = code_block("docs/tables.md", "text", "may be off")
    frame = LOANS.rename(columns={"loan amount": "amount", "state": "job", "balance": "inq_6"})
    frame = frame.assign(price=50000, debt=frame["income"] ** 0.5, home=frame["job"] % 3)
    stored = fit(frame, text.replace('"rent", "parents"', "0, 1")).stored
    said = on_columns(stored, 1) + on_relations(stored.relations)
    assert set(shown.replace("parents and rent", "0 and 1").splitlines()) <= set(said)


def test_plain_amounts_give_exactly_what_the_flags_give(fit, tmp_path):
    text = """[columns]
        income = 2
        debt = { by = 0.5, min = -9, max = 9, may_vanish = true }
        kids = "fixed"
        age = { by = 3, step = 1 }
        home = "any"
    """
    flags = {"scale": {"income": 2, "debt": 0.5, "age": 3}, "freeze": "kids", "integer": "age"}
    flags |= {"feature_bounds": {"debt": (-9, 9)}, "categorical": "home", "may_be_missing": "debt"}
    model, frame = save(scorecard(), tmp_path), applicants(100)
    stored = fit(frame, text, model).stored
    assert stored == fit(frame, None, model, **flags).stored
    assert not stored.has_rules


def test_names_beat_patterns_and_a_default_amount_is_for_numbers_only(fit):
    found = fit(PARTS, 'default = 7\n[columns]\n"*a*e" = 3\nage = 1\n"HAS_*" = 1')
    assert list(found.scale.values()) == [7, 7, 1, 3, 3, 0, 0, 0, 0]
    assert "has_car" in found.warnings[0]


@pytest.mark.parametrize("key", ["region", "Region", '"region_*"', '"[hr]*"'])
def test_a_group_is_freed_by_its_name_or_by_a_pattern_over_it(fit, key):
    found = fit(PARTS, f'default = "fixed"\n[columns]\n{key} = "any"')
    assert found.stored.relations.one_hot == (OneHot("region", REGIONS, cost=1),)
    assert {found.table[name].category_cost for name in REGIONS} == {None}


def test_a_group_may_be_declared_with_rows_that_have_none_or_denied(fit):
    frame = PARTS.rename(columns={"region_north": "n", "region_south": "s"})
    text = (
        'default = 1\n[columns]\nside = { moves = [["n", "other"]] }\n[one_hot]\nside = ["n", "s"]'
    )
    assert fit(frame, text).stored.relations.one_hot == (
        OneHot("side", ("n", "s"), True, 1, ((0, 2), (2, 0))),
    )
    assert fit(PARTS, "default = 1\n[one_hot]\nregion = []").stored.relations is None


def test_a_change_of_category_counts_at_the_eps_that_is_given(fit):
    text = 'default = "fixed"\n[columns]\nstate = "any"\nhas_car = { cost = 0.1 }'
    for keywords, eps, cost in (
        ({}, 1, 1),
        ({"eps": 0.25}, 0.25, 0.25),
        ({"eps": 3}, 3, 1),
        ({"flag_share": 0.1}, None, 1),
    ):
        found = fit(PARTS, text, kind=CalibrateSettings, **keywords)
        assert found.settings.known_eps == eps
        assert (found.table["state"].category_cost, found.table["has_car"].category_cost) == (
            cost,
            0.1,
        )


def test_formulas_are_sorted_and_rounded_as_their_columns_are(fit):
    frame = LOANS.assign(ratio=LOANS["ratio"].round(3))
    frame["twice"] = 2 * frame["ratio"]
    text = 'default = 1\n[derived]\ntwice = "2 * ratio"\nratio = "loan_amount / income"'
    assert fit(frame, text).stored.relations.derived == (
        ("ratio", "round(`loan amount` / income, 3)"),
        ("twice", "2 * ratio"),
    )


def test_a_division_by_zero_in_a_row_stops_nothing(fit):
    frame = LOANS.copy()
    frame.loc[3, ["income", "ratio"]] = 0
    assert fit(frame, 'default = 1\n[derived]\nratio = "loan_amount / income"').stored.has_rules


COLUMNS = 'default = "fixed"\n[columns]\n'
MISTAKES = {
    "max_change = 1": "max_change is no key; did you mean 'max_changed'",
    "max_changed = 0": "max_changed is 0; give a whole number",
    "max_changed = true": "max_changed is True",
    'default = "any"': "default is for numbers",
    "columns = 3": r"write \[columns\]",
    "[columns]\nage = 5%": r"not TOML: .*line 2",
    "[columns]\nage = 1": 'does not list .*region.*default = "fixed"',
    '[columns]\nage = 1\nregion = "any"': "does not list .*'income'",
    '[columns]\nage = 1\ndefault = "fixed"': "move that line above",
    'default = "fixed"': "leaves no column that can change",
    "default = 0.5": "default is 0.5, and 'loan amount' moves in steps of 1.*step = 0",
    COLUMNS + "agee = 1": "columns.agee .* did you mean 'age'",
    COLUMNS + "age = 1\nAge = 2": "columns.age and columns.Age are one",
    COLUMNS + '"x*" = 1': "matches no column",
    COLUMNS + '"a*" = 1\n"*ge" = 2': "disagree on 'age'",
    COLUMNS + "age = -1": "columns.age is -1; give an amount",
    COLUMNS + "age = nan": "columns.age is nan",
    COLUMNS + "age = inf": "columns.age is inf",
    COLUMNS + 'age = "-5%"': "columns.age is '-5%'",
    COLUMNS + "age = [1]": r"columns.age is \[1\]",
    COLUMNS + "age = { upp = 1 }": "columns.age.upp is no key; did you mean 'up'",
    COLUMNS + "age = { min = 0 }": "add by, up or down",
    COLUMNS + "age = { by = 1, min = 9, max = 3 }": "min 9 above max 3",
    COLUMNS + "age = { by = 1, min = 30 }": r"row \d+ .*'age'.*min and max in columns.age",
    COLUMNS + "age = { by = 1, at_least = 3 }": "floor under a percent",
    COLUMNS + "age = { up = 2, down = 0.5 }": "columns.age is 0.5",
    COLUMNS + "age = { by = 1, step = 5 }": "steps of 5.*a smaller step",
    COLUMNS + "age = { by = 1, cost = 2 }": "cost is for moves and may_vanish",
    COLUMNS
    + "age = { may_vanish = true }": "columns.age has may_vanish, .* takes no missing values",
    COLUMNS + "state = { moves = [] }": "moves is empty",
    COLUMNS + "state = { moves = [0, 1] }": "which is no move",
    COLUMNS + "state = { moves = [[0, 9]] }": "moves names '9', which is none of its categories",
    COLUMNS + "state = { by = 1, moves = [[0, 1]] }": "leave one out",
    COLUMNS + "region = 1": "is a one-hot group, and no number",
    COLUMNS + 'region = { moves = [["north", "soth"]] }': "did you mean 'south'",
    COLUMNS + '"region_*th" = "any"': "only a part of the one-hot group",
    COLUMNS + 'region = "any"\nregion_west = "fixed"': "changes only as a whole",
    COLUMNS + 'ratio = 1\n[derived]\nratio = "income"': "columns.ratio is derived",
    'constraints = ["region_west < 2"]\n' + COLUMNS + 'region = "any"': "group that may change",
    'default = 1\nconstraints = ["age + 1"]': "is no comparison",
    'default = 1\nconstraints = ["age > 30"]': r"'age > 30' under constraints, and row .*loosen",
    'default = 1\n[derived]\nratio = "age * 2"': "'ratio' under derived, and row 0 ",
    'default = 1\n[derived]\nratio = "age.real"': "derived.ratio is no arithmetic",
    'default = 1\n[derived]\nratio = "incme"': "derived.ratio names 'incme'.*'income'",
    'default = 1\n[derived]\nratio = "age"\nage = "ratio"': "cycle, in which 'ratio' reads 'age'",
    'default = 1\n[one_hot]\ng = ["has_car", "region_west"]': "'g' under one_hot, and row",
    'default = 1\n[one_hot]\nage = "region_*"': "has the name of a column",
    "#" * (1 << 20) + "\n": "larger than 1 MiB",
}


@pytest.mark.parametrize(("text", "words"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_names_its_key_and_the_remedy(fit, text, words):
    with pytest.raises(GuardError, match=r"t\.toml.*" + words):
        fit(LOANS, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (COLUMNS + "home = 1", "columns.home gives an amount to 'home', which .* text"),
        (COLUMNS + 'home = { moves = [["rent", "boat"]] }', "'boat', which is none"),
        (COLUMNS + "kids = { by = 1, step = 0 }", "the model takes 'kids' as whole numbers"),
        ('default = 1\nconstraints = ["home > 0"]', "reads 'home', which is text"),
        ('default = 1\n[derived]\nhome = "age"', "is a category to the model"),
    ],
)
def test_the_models_types_limit_the_file(fit, tmp_path, text, words):
    with pytest.raises(GuardError, match=words):
        fit(applicants(60), text, save(scorecard(), tmp_path))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--norm", "l2"], "leave --norm l2 out"),
        (["--freeze", "age"], "--freeze cannot go with --tolerances"),
        ([], "t.toml: it cannot be read"),
    ],
)
def test_the_command_stops_at_what_cannot_go_with_the_file(guard, tmp_path, flags, words):
    PARTS.to_csv(tmp_path / "x.csv", index=False)
    given = linear_for(PARTS, tmp_path), tmp_path / "x.csv", "--tolerances", tmp_path / "t.toml"
    code, _, error = guard("margins", *given, *flags, "-o", tmp_path / "o.csv")
    assert code == 2
    assert words in error


# The defaults


def test_whole_numbers_signs_and_dummies_follow_the_data(fit):
    found = fit(PARTS.assign(region_east=0))
    assert [n for n, c in found.table.items() if c.inferred_integer and c.integer] == [
        *("loan amount", "age", "state")
    ]
    assert [n for n, c in found.table.items() if c.inferred_minimum] == [
        *("loan amount", "income", "age", "state")
    ]
    assert (found.bounds["income"], found.bounds["balance"]) == ((0, None), (None, None))
    assert (found.scale["has_car"], found.table["has_car"].seen) == (0, (0, 1))
    assert found.stored.relations.one_hot == (OneHot("region", (*REGIONS, "region_east")),)


def test_each_default_can_be_turned_off(fit):
    found = fit(PARTS, integer="none", feature_bounds={"age": (None, None)}, freeze="income")
    assert not found.stored.needs_search
    assert [found.bounds[name][0] for name in ("state", "age", "income")] == [0, None, None]
    found = fit(PARTS, COLUMNS + "age = { by = 0.5, step = 0, min = -inf }")
    assert (found.table["age"].integer, found.bounds["age"]) == (False, (None, None))
    assert not found.stored.has_rules


def test_no_default_holds_for_few_rows_arrays_or_pixels(fit, tmp_path):
    model = linear_for(PARTS, tmp_path)
    assert fit(PARTS[:30], None, model).stored.table is not None
    assert fit(PARTS[:29], None, model).stored.table is None
    assert fit(PARTS.to_numpy(), None, model).stored.table is None
    assert fit(PARTS, None, model, bounds=(-9, 1e5)).stored.table is None
    pixels = pd.DataFrame(np.random.default_rng(0).integers(0, 17, (40, 64))).add_prefix("p")
    assert fit(pixels).stored.table is None


def test_codes_are_categories_and_a_normalised_tree_has_no_whole_numbers(fit, tmp_path):
    model = stump(tmp_path, 9, 4)
    found = fit(PARTS, None, model)
    assert (found.scale["state"], found.table["state"].seen) == (0, (0, 1, 2, 3, 4))
    assert fit(PARTS, "default = 2", model).scale["state"] == 0
    with pytest.raises(GuardError, match="takes as codes"):
        fit(PARTS, COLUMNS + '"st*" = 1', model)
    told = fit(PARTS, COLUMNS + "state = 1", model)
    assert (told.scale["state"], told.table["state"].seen) == (1, None)
    assert "as codes" in told.warnings[0]
    model = stump(tmp_path, 9, 4, "BRANCH_LT")
    assert fit(PARTS, None, model).table["state"].integer
    assert not fit(PARTS, None, model, std=2).table["state"].integer


@pytest.mark.parametrize(
    "told",
    [{"integer": "has_car"}, {"scale": {"has_car": 1}}, {"text": COLUMNS + "has_car = 1"}],
)
def test_a_dummy_that_is_told_to_move_is_whole_and_stays_0_or_1(fit, told):
    found = fit(PARTS, **told)
    assert (found.scale["has_car"], found.bounds["has_car"]) == (1, (0, 1))
    assert found.table["has_car"].integer


def test_a_flag_frees_a_group_only_in_linf(fit):
    assert fit(PARTS, categorical={"region": 0.5}).stored.relations.one_hot[0].cost == 0.5
    assert fit(PARTS, categorical="region_west").stored.relations is None
    with pytest.raises(GuardError, match="only in linf"):
        fit(PARTS, categorical="region", norm="l2")


def test_only_dummies_that_truly_exclude_each_other_are_a_group(fit):
    rng = np.random.default_rng(0)
    kinds = pd.Series(rng.choice(["blue_collar", "admin", "none"], 200))
    frame = pd.concat(
        [
            PARTS[["balance"]],
            pd.get_dummies(kinds, prefix="job_kind", drop_first=True, dtype=int),
            pd.DataFrame(rng.integers(0, 2, (200, 3))).add_prefix("tag_"),
            pd.DataFrame(np.eye(200, 3, dtype=int)).add_prefix("rare_"),
        ],
        axis=1,
    )
    assert fit(frame).stored.relations.one_hot == (
        OneHot("job_kind", ("job_kind_blue_collar", "job_kind_none"), may_be_empty=True),
    )


def test_a_run_in_which_nothing_can_move_stops(fit):
    frame = PARTS[["age", "state", "has_car"]]
    with pytest.raises(GuardError, match=r"no column can change at eps 0\.5.*--integer none"):
        fit(frame, eps=0.5)
    assert fit(frame, eps=0.1, scale={"age": 10}).scale["age"] == 10


@pytest.mark.parametrize(
    "formula", ["age + income", "income - age", "income * age", "age / income"]
)
def test_a_column_that_follows_two_others_is_found_with_its_line(fit, tmp_path, formula):
    frame = PARTS.assign(income=PARTS["income"].where(PARTS.index % 7 > 0))
    frame["made"] = frame.eval(formula).where(frame["income"].notna(), -1)
    model = stump(tmp_path, 10, 2, "BRANCH_LT")
    message = fit(frame, None, model).alarms["derived"]
    line = tomllib.loads(message.split("put ")[1].split(" under")[0])
    np.testing.assert_allclose(frame.eval(line["made"]), frame.eval(formula))
    frame["made"] = frame.eval(formula)
    assert not fit(frame, None, model, tolerances={"default": 1, "derived": line}).alarms
    assert not fit(frame, None, model, freeze=["age", "income", "made"]).alarms
    frame.loc[199, "made"] *= 1.001
    assert not fit(frame, None, model).alarms


def test_constants_copies_and_sparse_or_binary_columns_are_not_derived(fit):
    few = np.where(PARTS.index < 3, 5, 0)
    frame = PARTS.assign(one=1, copy=PARTS["age"], older=PARTS["age"] + 1, few=few)
    frame["most"] = frame["age"] + few
    frame["not_west"] = frame["region_north"] + frame["region_south"]
    assert not fit(frame).alarms


def test_a_ratio_is_found_among_a_thousand_columns(fit):
    x = np.random.default_rng(0).poisson(2, (300, 1000)).astype(float)
    x[:, 500] = x[:, 7] / np.where(x[:, 99], x[:, 99], np.inf)
    frame = pd.DataFrame(x, columns=[f"{'ab'[n % 2]}{n}" for n in range(1000)])
    assert 'a500 = "b7 / b99"' in fit(frame).alarms["derived"]


# Bundles


@pytest.fixture(scope="module")
def ruled(made_once):
    def fill(folder):
        model = stump(folder, 10, 2, "BRANCH_LT", (30, 45))
        options = {"tolerances": tomllib.loads(RULES), "out": folder / "b", "effort": "fast"}
        (folder / "summary").write_text(str(calibration.calibrate(model, LOANS, **options)))

    return made_once("ruled", fill) / "b"


def test_a_bundle_passes_it_all_on_and_a_file_replaces_it(fit, ruled):
    old = BaseConfig.read(ruled).manifest.preprocessing
    assert fit(loans(seed=1), model=ruled).stored == old
    names = [name.upper() for name in reversed(LOANS.columns)]
    frame = loans(seed=1).rename(columns=str.upper)[names]
    found = fit(frame, like=ruled, columns=names)
    assert found.stored.scale == old.scale[::-1]
    assert found.table["INCOME"].tolerance == old.table[1].tolerance
    assert found.table["STATE"].moves == old.table[4].moves
    assert found.stored.relations.derived == (("RATIO", "`LOAN AMOUNT` / INCOME"),)
    assert found.stored.relations.one_hot[0].columns == tuple(map(str.upper, REGIONS))
    assert fit(LOANS, "default = 2", like=ruled).stored == fit(LOANS, "default = 2").stored
    with pytest.raises(GuardError, match="give --integer none"):
        fit(LOANS.assign(age=LOANS["age"] + 0.5), like=ruled)
    younger = LOANS.assign(age=LOANS["age"] - 30)
    with pytest.raises(GuardError, match=r"never negative.*such as age=:"):
        fit(younger, like=ruled)
    assert fit(younger, like=ruled, feature_bounds={"age": (None, None)}).bounds["age"][0] is None


def test_no_default_alters_a_bundles_threat_model(fit, tmp_path):
    model, frame = linear_for(PARTS, tmp_path), PARTS + np.random.default_rng(0).random(PARTS.shape)
    calibration.calibrate(model, frame - frame.min() - 0.5, eps=0.6, out=tmp_path / "b", **PLAIN)
    assert fit(PARTS, None, model, like=tmp_path / "b").stored.table is None


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("", "", None),
        ("`loan amount` / Income", "loan_amount/`income`", None),
        ('"5%"', '"6%"', "the percent down of 'income' is 5 in"),
        ("up = 2", "by = 2", "the amount down of 'age'"),
        ("step = 100", "step = 50", "the step of"),
        ("[[0, 3]]", "[[0, 2]]", "the list of moves in 'state'"),
        ("max_changed = 2", "", "max_changed is 2"),
        ("20 *", "21 *", "the constraint"),
        ('from = "west"', 'from = "south"', "the group 'region'"),
    ],
)
def test_bundles_are_compared_only_under_the_same_tolerances(fit, ruled, before, after, words):
    old = BaseConfig.read(ruled)
    frame = loans(seed=2).eval("income = 3 * income").eval("ratio = `loan amount` / income")
    stored = fit(frame, RULES.replace(before, after)).stored
    assert stored.scale != old.manifest.preprocessing.scale
    new = replace(old, manifest=replace(old.manifest, preprocessing=stored))
    if words is None:
        check_comparable(old, new, False)
    else:
        with pytest.raises(GuardError, match=words):
            check_comparable(old, new, False)


def test_a_comparison_of_proven_flags_says_it_at_another_eps(ruled):
    comparison = calibration.compare(ruled, ruled, LOANS[:20], eps=2)
    assert "age may only rise, by 4, in whole steps, and never below 0." in comparison.threat_model


def test_the_report_says_it_in_words(ruled):
    manifest = BaseConfig.read(ruled).manifest
    sentences = [
        "loan amount may be off by 500, in steps of 100, and never below 0 or above 50000.",
        "income may be off by 5% of its value (or by 50, if that is more), and never below 0.",
        "age may only rise, by 2, in whole steps, and never below 0.",
        "state may change only between 0 and 3.",
        "region may change only between north and south, or from west to north.",
        "balance and has_car cannot change.",
        "At most 2 columns change at once.",
        "ratio is `loan amount` / income, and follows its parts.",
        "Every change keeps `loan amount` <= 20 * income.",
        "region is one category, in the columns region_north, region_south and region_west.",
    ]
    assert threat_in_words(manifest, 1)[1:] == sentences
    assert all(each in (ruled.parent / "summary").read_text() for each in sentences)
    assert sentences[1] in (ruled / "report.html").read_text()
    smaller = threat_in_words(manifest, 0.3)
    assert smaller[1].startswith("loan amount may be off by 100,")
    assert "age, state and region cannot change at this eps." in smaller
