"""Each decision rule's arithmetic, against its definition."""

from dataclasses import replace

import numpy as np
import pytest

from guard.bundle.decision import DecisionRule
from guard.bundle.folder import read_manifest
from guard.detection.verdicts import logit_margin
from support.outside import ROOT
from support.rules import by_definition, differ

NEW = [
    DecisionRule(top_k=3),
    DecisionRule(min_confidence=0.8),
    DecisionRule(min_confidence=0.35),
    DecisionRule(min_confidence=0.7, link="votes"),
]
EVERY = [
    *((rule, 5) for rule in NEW),
    (DecisionRule(min_confidence=0.9, link="sigmoid"), 2),
    (DecisionRule(), 5),
    (DecisionRule(flips=((0, 1), (0, 2), (3, 1))), 5),
    (DecisionRule((0.2, 0.7)), 2),
    (DecisionRule((0.4,), multi_label=True, link="sigmoid"), 5),
]
each_rule = pytest.mark.parametrize(("rule", "classes"), EVERY)


def logits(classes, seed=0, spread=2):
    return np.random.default_rng(seed).normal(0, spread, (400, classes)).astype(np.float32)


@pytest.mark.parametrize("rule", NEW)
def test_the_decision_is_the_definitions(rule):
    for z in (logits(5), logits(5).round(), logits(5, spread=300)):
        assert rule.decide(z).tolist() == by_definition(rule, z).tolist()
        assert rule.decide(z).shape[1:] == rule.shape(5)


def test_a_probability_that_only_equals_the_level_abstains():
    half = DecisionRule(min_confidence=0.5)
    assert half.decide(np.float32([[1, 1], [1, 1.001]])).tolist() == [-1, 1]
    votes = DecisionRule(min_confidence=0.8, link="votes")
    assert votes.decide(np.float32([[0.8, 0.2], [0.1, 0.9]])).tolist() == [-1, 1]


@each_rule
def test_a_gap_is_negative_exactly_where_the_decision_has_changed(rule, classes):
    before = logits(classes)
    after = before + logits(classes, seed=1, spread=0.7)
    origin = rule.kind.origin(rule.scores(before))
    flipped = rule.flipped(rule.decide(before), rule.decide(after))
    assert 0 < flipped.sum() < len(flipped)
    gaps = rule.kind.gaps(origin, rule.scores(after))
    assert (gaps < 0).any(axis=1).tolist() == flipped.tolist()
    assert rule.kind.lead(origin, rule.scores(after)).tolist() == gaps.min(axis=1).tolist()


@each_rule
def test_scorers_get_the_least_gaps_and_their_true_gradients(rule, classes):
    z = logits(classes)
    z = z[~rule.exempt(rule.decide(z))]
    count = rule.most_rivals(classes)
    gaps, weights = rule.nearest_gaps(z, count)
    np.testing.assert_allclose(logit_margin(rule.decision_scores(z)), gaps[:, 0], atol=1e-5)
    step = logits(classes, seed=2, spread=1e-3)[: len(z)]
    rise = rule.nearest_gaps(z + step, count)[0] - gaps
    # A few rows change their decision or the order of their rivals.
    assert np.mean(np.abs(rise - np.einsum("nrc,nc->nr", weights, step)) < 1e-5) > 0.98


@each_rule
def test_exact_terms_rule_out_just_the_changes_that_did_not_happen(rule, classes):
    before = logits(classes)
    after = before + logits(classes, seed=1, spread=0.7)
    decision, scores = rule.decide(before), rule.scores(after)
    row, higher, lower = rule.kind.specification(decision, scores.shape[1])
    slack = rule.kind.slack(scores[row, higher] - scores[row, lower], decision[row])
    flipped = rule.flipped(decision, rule.decide(after))
    assert np.unique(row[slack <= 0]).tolist() == np.flatnonzero(flipped).tolist()


@pytest.mark.parametrize("level", [0.35, 0.8])
def test_linear_conditions_never_pass_a_change_of_confidence(level):
    rule, passed = DecisionRule(min_confidence=level), 0
    nearby = logits(4, seed=1, spread=0.7)
    for z in logits(4)[:60, None]:
        decision, holds = rule.decide(z), np.ones(len(nearby), bool)
        _, higher, lower = rule.kind.specification(decision, 4)
        for up, down in zip(higher.T, lower.T, strict=True):
            terms = (z + nearby)[:, up] - (z + nearby)[:, down]
            mix, levels = rule.kind.conditions(terms.min(axis=0)[:, None], decision)
            holds &= (terms @ mix > levels).all(axis=1)
        assert not (holds & differ(decision, rule.decide(z + nearby))).any()
        passed += holds.mean()
    assert passed > 20


def test_accuracy_and_names():
    top, sure = DecisionRule(top_k=2), DecisionRule(min_confidence=0.6)
    assert top.right(np.array([[0, 2], [1, 2]]), np.array([2, 0])).tolist() == [True, False]
    assert sure.right(np.array([-1, 2]), np.array([2, 2])).tolist() == [False, True]
    assert top.name([0, 2], "abc") == "a + c"
    assert (sure.name(-1, "abc"), sure.name(2, "abc")) == ("no class", "c")


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 0},
        {"top_k": 2, "cutoffs": (0.5,)},
        {"top_k": 2, "flips": ((0, 1),)},
        {"top_k": 2, "min_confidence": 0.5},
        {"min_confidence": 1.0},
        {"min_confidence": 0.5, "link": "none"},
        {"min_confidence": 0.5, "flips": ((0, 1),)},
        {"min_confidence": 0.5, "cutoffs": (0.5,), "multi_label": True},
    ],
)
def test_a_combination_that_means_nothing_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        DecisionRule(**fields)


def test_a_manifest_refuses_a_rule_that_its_classes_or_its_version_cannot_hold():
    old = read_manifest(ROOT / "tests/fixtures/bundle-v2")
    with pytest.raises(ValueError, match="does not fit"):
        replace(old.model, decision=DecisionRule(top_k=old.model.classes))
    with pytest.raises(ValueError, match="format_version 5"):
        replace(old, model=replace(old.model, decision=DecisionRule(min_confidence=0.6)))
