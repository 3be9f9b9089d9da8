"""Formulas against Python's own arithmetic, and their ranges against their values."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.bundle.formulas import Formula, FormulaError

LEAVES = st.sampled_from(["a", "b", "2", "0.5", "3"])
TEXTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from([*"+-*/", "**", "<", ">="]), inner)
        | st.builds("{}({})".format, st.sampled_from(["-", "abs", "sqrt", "log", "floor"]), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize(
    "text",
    [
        "a - b / 4 * -a",
        "(a + 1) ** 2 - b",
        "max(a, b, 4) + abs(b)",
        "round(a / b, 2)",
        "a > b > -9",
    ],
)
def test_a_value_is_pythons(text):
    value = Formula.of_number(text).value({"a": np.array(7.0), "b": np.array(-3.0)})
    assert value == pytest.approx(float(eval(text, {"a": 7.0, "b": -3.0})))


@given(text=TEXTS, ends=st.lists(st.integers(-4, 4), min_size=4, max_size=4))
def test_a_range_holds_every_value(text, ends):
    a, b = np.sort(np.reshape(ends, (2, 2))).astype(float)
    formula = Formula.of_number(f"{text} + 0 * a")
    low, high = formula.range({"a": tuple(a), "b": tuple(b)})
    values = formula.value({"a": np.linspace(*a, 17)[:, None], "b": np.linspace(*b, 17)})
    slack = 1e-9 * np.abs(values)
    assert not ((values < low - slack) | (values > high + slack)).any()


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("a + b <= 0.3", True),
        ("a + b == 0.3", True),
        ("a + b > 0.3", False),
        ("a < a", False),
        ("a != b and (b < a or b >= 0.2)", True),
        ("0 <= b <= a", False),
    ],
)
def test_a_condition_counts_in_the_decimals_that_were_typed(text, holds):
    slack = Formula.of_condition(text).value({"a": np.array(0.1), "b": np.array(0.2)})
    assert (slack >= 0) == holds


def test_a_division_by_zero_has_no_value_whatever_follows():
    formula = Formula.of_number("min(1 / `net income`, 5)")
    values = formula.value({"net income": np.array([0.0, 1.0])})
    np.testing.assert_array_equal(values, [math.nan, 1])


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "a.b",
        "a[0]",
        "'a'",
        "a if b else 1",
        "a in b",
        "-" * 500 + "a",
        "a +",
        "1 + 2",
        "",
    ],
)
def test_what_is_no_arithmetic_is_refused(text):
    with pytest.raises(FormulaError):
        Formula.of_number(text)
