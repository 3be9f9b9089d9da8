"""Taking back the changes that an example does not need, and saying the rest in words."""

from types import SimpleNamespace

import numpy as np
import pytest

from guard.bundle.columns import Column
from guard.bundle.decision import DecisionRule
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import OneHot, Relations
from guard.tensors import TensorSpec
from guard.verification.explaining import Explainer, as_explanation, as_reasons
from guard.verification.slices import finish


def explained(logit, batch, example, names=None, mean=(0,), std=(1,), **table):
    """The pruned examples and their changes, for a model whose class is the sign of `logit`."""
    batch, example = np.float32(batch), np.float32(example)
    shape = batch.shape[1:]
    spec = SimpleNamespace(decision=DecisionRule(), input=TensorSpec("x", "FP32", shape))
    preprocessing = Preprocessing(shape, mean, std, 0, None, columns=names, **table)
    explainer = Explainer(spec, preprocessing, lambda x: np.c_[np.zeros(len(x)), logit(x)])
    pruned = finish(explainer.pruning(batch, example, np.int64(logit(batch) > 0)))
    return pruned, explainer.changes(batch, pruned)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_left_flips_the_row_and_needs_each_change(seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=2**10) - 0.8  # Any function of which columns have changed.
    truth[0], truth[-1] = -1, 1

    def logit(x):
        return truth[(x > 0) @ 2 ** np.arange(10)]

    example = np.float32(rng.random((600, 10)) < 0.8)
    example = example[logit(example) > 0]
    pruned, changes = explained(logit, 0 * example, example)
    assert (logit(pruned) > 0).all()
    assert (pruned <= example).all()
    assert list(map(len, changes)) == pruned.sum(axis=1).tolist()
    for row, column in np.argwhere(pruned):
        assert logit(pruned[[row]] * (np.arange(10) != column)) < 0
    alone, _ = explained(logit, 0 * example[-1:], example[-1:])
    assert alone.tolist() == pruned[-1:].tolist()


def test_the_changes_that_do_most_are_kept():
    _, (changes,) = explained(lambda x: x @ [1, 1, 3, 1] - 2.5, [[0] * 4], [[1] * 4], (*"abcd",))
    assert as_explanation(changes) == "c 0 to 1"


def test_a_group_is_one_change_and_a_derived_column_follows_its_parts():
    names = ("amount", "income", "ratio", "job_fixed", "job_partime")
    job = OneHot("job", names[3:], cost=1)
    relations = Relations(derived=(("ratio", "amount / income"),), one_hot=(job,))
    pruned, (changes,) = explained(
        lambda x: x[:, 2] + x[:, 4] - 1.55,
        [[50, 100, 0.5, 1, 0]],
        [[60, 96, 0.625, 0, 1]],
        names,
        table=(Column(),) * 5,
        relations=relations,
    )
    assert pruned.tolist() == np.float32([[60, 100, 0.6, 0, 1]]).tolist()
    assert as_explanation(changes) == "amount 50 to 60; job fixed to partime"
    assert as_reasons(changes) == "amount, job"


def test_a_change_stays_where_a_constraint_needs_it():
    rules = {"table": (Column(),) * 3, "relations": Relations(constraints=("amount <= price",))}
    batch, example = [[90, 95, 0], [90, 200, 0]], [[101, 105, 1], [101, 210, 1]]
    _, changes = explained(
        lambda x: x[:, 0] - 100, batch, example, ("amount", "price", "z"), **rules
    )
    assert list(map(as_reasons, changes)) == ["amount, price", "amount"]


def test_normalised_values_are_said_as_they_were_typed_and_still_flip():
    rng = np.random.default_rng(0)
    typed, cuts = rng.integers(-99, 99, (200, 1)) / 10, np.float32(rng.uniform(2, 3, (200, 1)))
    typed[0] = 0

    def normalised(values):
        return (np.float32(values) - np.float32(3.3)) / np.float32(7.1)

    units = {"mean": (3.3,), "std": (7.1,)}
    _, changes = explained(lambda x: x[:, 0] - 1.9, normalised(typed), cuts, ("a",), **units)
    assert [each.before for (each,) in changes] == [f"{value:g}" for value in typed.flat]
    assert (normalised([[float(each.after)] for (each,) in changes]) >= cuts).all()


def test_a_wide_row_takes_few_runs_of_the_model():
    runs = []

    def logit(x):
        runs.append(len(x))
        return x[:, 7] + x[:, 9000] - 1.5

    _, (changes,) = explained(logit, np.zeros((1, 20_000)), np.ones((1, 20_000)))
    assert as_reasons(changes) == "7, 9000"
    assert sum(runs) < 1000
    assert max(runs) <= 4


def shortened(flips, row, example, scale, order=np.inf, **table):
    """The explanation at an eps of 1, for a float64 model that `flips` some rows."""
    batch, example, shape = np.array([row], float), np.array([example], float), (len(row),)
    spec = SimpleNamespace(decision=DecisionRule(), input=TensorSpec("x", "FP64", shape))
    names = (*"abc",)[: len(row)]
    preprocessing = Preprocessing(shape, (0,), (1,), 0, None, columns=names, scale=scale, **table)
    explainer = Explainer(spec, preprocessing, lambda x: np.c_[~flips(x), flips(x)] * 1.0)
    short = finish(explainer.shortening(batch, example, np.zeros(1, int), 1, order))
    return as_explanation(*explainer.changes(batch, short))


@pytest.mark.parametrize(
    ("before", "after", "end", "tolerance", "told"),
    [
        (0, 1.0000000180025096e-35, 9, 0.01, "0 to 0.0001"),
        (10, 9.500000000000002, 0, 0.5, "10 to 9.5"),
        (73.04, 73.22000000000003, 99, 2, "73.04 to 73.23"),
        (73.04, 73.22000000000003, 73.225, 2, "73.04 to 73.221"),  # The model flips back.
        (0, 0.12340000000000002, 9, 0.12345, "0 to 0.12341"),  # The tolerance ends.
        (0, 1.0000000180025096e-35, 1e-30, 0.01, "0 to 1.0000000180025096e-35"),
    ],
)
def test_a_value_is_short_if_it_then_flips_within_its_tolerance(
    before, after, end, tolerance, told
):
    def flips(x):
        return (min(after, end) <= x[:, 0]) & (x[:, 0] <= max(after, end))

    assert shortened(flips, [before], [after], (tolerance,)) == f"a {told}"


def test_short_values_share_the_radius_and_keep_the_constraints():
    example = [0.59500001, 0.40100001]

    def flips(x):
        return (x >= example).all(axis=1)

    assert shortened(flips, [0, 0], example, (1, 1)) == "a 0 to 0.6; b 0 to 0.41"
    assert shortened(flips, [0, 0], example, (1, 1), 1) == "a 0 to 0.596; b 0 to 0.402"
    rules = {"table": (Column(),) * 2, "relations": Relations(constraints=("a <= 0.598",))}
    assert shortened(flips, [0, 0], example, (1, 1), **rules) == "a 0 to 0.596; b 0 to 0.41"
