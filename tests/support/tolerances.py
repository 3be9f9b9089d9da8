"""Random tables, models and tolerances, and all that a row may become, by enumeration.

Nothing here uses the product's own reading of a tolerances file.
"""

import math
from itertools import combinations, product

import numpy as np
import pandas as pd
from onnx import helper

from support.forests import ensemble_node, ml_model

REGIONS = ["region_east", "region_north", "region_west"]
FORMULAS = ["age + rate", "age / rate", "debt - age", "rate * debt", "abs(age - 10) * rate"]
CONSTRAINTS = [
    *("4 * rate <= age", "age + debt >= 22", "rate < 2 or age > 12", "age * rate <= 20"),
    "job < 2 or age >= 13",
]
_ML = {"domain": "ai.onnx.ml"}


def evaluated(formula, columns):
    with np.errstate(all="ignore"):
        return pd.eval(formula, local_dict={n: pd.Series(v) for n, v in columns.items()}).to_numpy()


def random_table(rng, file, rows=40):
    """`age` and `debt` are whole, and `debt` has gaps. `rate` has fractions. `job` is a code."""
    drawn = 50 * rows
    frame = pd.DataFrame(
        {
            "age": rng.integers(5, 16, drawn),
            "debt": rng.integers(0, 21, drawn).astype(float),
            "rate": rng.integers(2, 10, drawn) / 2 + rng.choice([0, 0.1], drawn),
            "job": rng.integers(0, 4, drawn),
        }
    )
    frame = frame[keeps_the_constraints(file, dict(frame), 0)]
    frame = frame.groupby("job").head(rows // 4).reset_index(drop=True)
    frame.loc[::5, "debt"] = np.nan
    regions = rng.permutation(np.arange(rows) % rng.choice([3, 4]))  # The fourth has no column.
    for number, name in enumerate(REGIONS):
        frame[name] = (regions == number).astype(int)
    for name, formula in file.get("derived", {}).items():
        frame[name] = evaluated(formula, frame)
    return frame.astype(np.float64)


def random_file(rng, formulas):
    def number(whole):
        def size():
            return str(rng.choice(["10%", "25%", "50%"])) if rng.random() < 0.5 else amount()

        def amount():
            return int(rng.integers(2, 5)) if whole else float(rng.choice([0.5, 0.6, 1, 1.5]))

        forms = [{"by": size()}, {"up": size(), "down": 0}, {"up": size(), "down": size()}]
        forms += [{"down": size(), "up": 0}, {"by": "20%", "at_least": amount()}]
        entry = forms[rng.integers(len(forms))]
        if rng.random() < 0.4:
            entry["step"] = 2 if whole else float(rng.choice([0.5, 0.25, 0.1]))
        return entry

    columns = {"age": number(True), "debt": number(True), "rate": number(False)}
    for name, bounds in {"age": (5, 15), "debt": (0, 20), "rate": (1, 4.6)}.items():
        if rng.random() < 0.5:
            columns[name] |= dict(zip(("min", "max"), bounds, strict=True))
    if rng.random() < 0.3:
        columns["debt"]["may_vanish"] = True
    if rng.random() < 0.2:
        columns[str(rng.choice(["age", "rate"]))] = "fixed"
    columns["job"] = ["fixed", "any", {"moves": [[0, 1], [1, 2, 3]]}, {"moves": [[0, 3]]}][
        rng.integers(4)
    ]
    columns["region"] = ["fixed", "any", "any", {"moves": [["east", "west"]]}][rng.integers(4)]
    file = {"columns": columns, "one_hot": {"region": "region_*"}}
    if rng.random() < 0.6:
        file["max_changed"] = int(rng.integers(1, 4))
    if formulas and rng.random() < 0.7:
        file["derived"] = {"mix": str(rng.choice(FORMULAS))}
    if formulas and ("derived" not in file or rng.random() < 0.5):
        file["constraints"] = [str(rng.choice(CONSTRAINTS))]
    return file


def random_trees(rng, frame, outputs, trees=6, depth=3):
    """The model, and its thresholds on `rate`. Some lie on the rows' values, and some between."""
    nodes, leaves = [], []

    def grow(tree, number, left):
        node = {"treeids": tree, "nodeids": number, "featureids": 0, "values": 0.0}
        node |= {"truenodeids": 0, "falsenodeids": 0, "missing_value_tracks_true": 0}
        if not left:
            nodes.append(node | {"modes": "LEAF"})
            leaves.extend((tree, number, n, rng.normal()) for n in range(outputs))
            return
        feature = int(rng.integers(frame.shape[1]))
        name = frame.columns[feature]
        value = float(rng.choice(frame[name].dropna())) + float(rng.choice([0, 0.3]))
        mode = str(rng.choice(["BRANCH_LEQ", "BRANCH_LT"]))
        if name == "job" or (name in ("age", "debt") and rng.random() < 0.15):
            value, mode = math.floor(value), "BRANCH_EQ"
        node |= {"featureids": feature, "values": 0.5 if name in REGIONS else float(value)}
        node |= {"truenodeids": 2 * number + 1, "falsenodeids": 2 * number + 2, "modes": mode}
        nodes.append(node | {"missing_value_tracks_true": int(rng.integers(2))})
        grow(tree, 2 * number + 1, left - 1)
        grow(tree, 2 * number + 2, left - 1)

    for tree in range(trees):
        grow(tree, 0, depth)
    operator = ensemble_node("x", nodes, leaves, outputs, base_values=_lead(rng, outputs).tolist())
    cuts = [node["values"] for node in nodes if node["featureids"] == 2]
    return ml_model([operator], frame.shape[1], outputs), np.float32(cuts)


def random_network(rng, frame, outputs, hidden=0):
    """Behind an imputer. Without `hidden` units it is linear."""
    filled = frame.fillna(frame.mean())
    width = hidden or outputs
    first = rng.normal(size=(frame.shape[1], width)) / filled.std().to_numpy()[:, None]
    weights = {"w": first, "b": rng.normal(size=width) - filled.mean().to_numpy() @ first}
    weights["b"] += _lead(rng, width) * (not hidden)
    fill = {"imputed_value_floats": frame.mean().tolist(), "replaced_value_float": math.nan}
    nodes = [
        helper.make_node("Imputer", ["x"], ["filled"], **fill, **_ML),
        helper.make_node("Gemm", ["filled", "w", "b"], ["z" if hidden else "y"]),
    ]
    if hidden:
        weights["v"] = rng.normal(size=(hidden, outputs))
        nodes.append(helper.make_node("Relu", ["z"], ["h"]))
        nodes.append(helper.make_node("MatMul", ["h", "v"], ["y"]))
    weights = {name: np.float32(each) for name, each in weights.items()}
    return ml_model(nodes, frame.shape[1], outputs, **weights), np.float32([])


def _lead(rng, outputs):
    """A head start for one class, so that about half of the rows are robust."""
    return np.eye(outputs)[0] * rng.uniform(0, 7)


def _range(entry, value):
    def size(side):
        given = entry.get(side, entry.get("by"))
        if isinstance(given, str):
            return max(float(given[:-1]) / 100 * abs(value), entry.get("at_least", 0))
        return given

    low, high = max(value - size("down"), entry.get("min", 0)), value + size("up")
    return round(low, 9), round(min(high, entry.get("max", math.inf)), 9)


def _numbers(name, entry, value, frame, cuts):
    """All values of a column with steps. Of a continuous one, a grid and both sides of each cut."""
    if entry == "fixed":
        return []
    if math.isnan(value):
        span = entry.get("min", 0), entry.get("max", frame[name].max())
        return list(range(span[0], int(span[1]) + 1)) * entry.get("may_vanish", False)
    low, high = _range(entry, value)
    if step := entry.get("step", float(name != "rate")):
        values = np.round(value + step * np.arange(-40, 41), 9)
    else:
        values = np.r_[
            np.linspace(low, high, 5), cuts, np.nextafter(cuts, 0), np.nextafter(cuts, 9)
        ]
    values = np.unique(np.float32(values))
    inside = values[(np.float32(low) <= values) & (values <= np.float32(high))]
    return [*inside[inside != np.float32(value)], *[math.nan] * entry.get("may_vanish", False)]


def _categories(entry, own, everything):
    if isinstance(entry, str):
        return [each for each in everything if each != own and entry == "any"]
    return sorted({each for some in entry["moves"] if own in some for each in some} - {own})


def choices(file, frame, row, cuts):
    """For each of the owner's five columns: its value in the row, and the others it may take."""
    entries, regions = file["columns"], [name.removeprefix("region_") for name in REGIONS]
    regions += ["other"] * bool((frame[REGIONS].sum(axis=1) == 0).any())
    own = [row["age"], row["debt"], row["rate"], row["job"], region_of(row[REGIONS])]
    others = [_numbers(n, entries[n], row[n], frame, cuts) for n in ("age", "debt", "rate")]
    others.append(_categories(entries["job"], row["job"], range(4)))
    others.append(
        list(map(regions.index, _categories(entries["region"], regions[own[4]], regions)))
    )
    return own, others


def region_of(dummies):
    assert set(dummies) <= {0, 1}
    assert sum(dummies) <= 1
    return int(np.argmax([*dummies, 1]))


def neighbours(file, frame, row, cuts):
    """Float32 rows for the model: every one that the row may become."""
    own, others = choices(file, frame, row, cuts)
    points = [
        point
        for count in range(file.get("max_changed", 5) + 1)
        for changed in combinations(range(5), count)
        for point in product(*(others[n] if n in changed else [own[n]] for n in range(5)))
    ]
    *columns, region = np.array(points, float).T
    columns = dict(zip(frame.columns, [*columns, *(region == n for n in range(3))], strict=False))
    for name, formula in file.get("derived", {}).items():
        columns[name] = evaluated(formula, columns | {"rate": columns["rate"].round(7)})
    rows = np.column_stack(list(columns.values())).astype(np.float32)
    return rows[keeps_the_constraints(file, columns, 0) & ~np.isinf(rows).any(axis=1)]


def keeps_the_constraints(file, columns, slack):
    """One that reads a missing value holds. `rate` may be off by the `slack`."""
    keeps = np.ones(len(columns["age"]), bool)
    for formula in file.get("constraints", ()):
        rates = [columns | {"rate": columns["rate"] + way * slack} for way in (-1, 1)]
        holds = np.any([evaluated(formula, each) for each in rates], axis=0)
        keeps &= holds | (np.isnan(np.asarray(columns["debt"])) & ("debt" in formula))
    return keeps


def check_example(file, frame, row, example):
    """Fail unless the `example`, a row as the model takes it, keeps every rule of the file."""
    new = pd.Series(np.float64(example), frame.columns)
    own, others = choices(file, frame, row, np.float32([]))
    values = [new["age"], new["debt"], new["rate"], new["job"], region_of(new[REGIONS])]
    changed = [n for n in range(5) if not np.array_equal(*np.float32([own[n], values[n]]), True)]
    assert 0 < len(changed) <= file.get("max_changed", 5)
    for number in changed:
        entry = file["columns"]["rate"]
        if number == 2 and entry != "fixed" and "step" not in entry:
            low, high = _range(entry, own[2])
            assert low - 1e-6 <= values[2] <= high + 1e-6
        else:
            assert np.isclose(others[number], values[number], 0, 1e-6, equal_nan=True).any()
    columns = {name: np.array([value]) for name, value in new.items()}
    assert keeps_the_constraints(file, columns, 1e-6).all()
    for name, formula in file.get("derived", {}).items():
        np.testing.assert_allclose(columns[name], evaluated(formula, columns), 1e-5, 1e-6)
