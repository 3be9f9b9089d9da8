"""Attacks, scorers and proofs under top-k and min-confidence, against closed forms and sweeps."""

from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest
from onnx.numpy_helper import from_array, to_array
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

from calibration.inputs.problem import load_problem
from calibration.inputs.verifiers import find_backward, verifier_parts
from calibration.margins.attacks.confirm import confirmed_margins
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.clever import Sampling, clever
from calibration.margins.bounds.exact_trees import exact_margins
from calibration.margins.slopes import rival_slopes
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.triage import measure_at_eps
from calibration.running.work import working
from guard.backends.onnx_runtime import import_onnxruntime
from guard.bundle.decision import DecisionRule
from support.forests import changes, enumerated_margins, random_forest, rows_on_thresholds
from support.graphs import ORDERS, linear_model, random_linear, random_rows, relu_model, save
from support.measuring import gradient_scores
from support.rules import by_definition, differ, swept_margins, top_margin

pytestmark = pytest.mark.slow

TOP, SURE, UNSURE = (
    DecisionRule(top_k=3),
    DecisionRule(min_confidence=0.8),
    DecisionRule(min_confidence=0.4),
)
RULES = {"top 3": TOP, "above 0.8": SURE, "above 0.4": UNSURE}
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
each_norm = pytest.mark.parametrize("norm", ORDERS)
FIRST_OUTPUT = itemgetter(0)
WIDE = random_linear(8)
PLANE = random_rows(40, 2)


class Case:
    """A model, its rows, and plain ONNX Runtime to judge them."""

    def __init__(self, model, x, folder, logits=FIRST_OUTPUT, **options):
        path = save(model, folder)
        self.x, self._problem, self._logits = x, load_problem(path, x, **options), logits
        self._session = import_onnxruntime().InferenceSession(str(path))

    def under(self, rule):
        return replace(self._problem.with_rule(rule), label_outputs=())  # A label gives way.

    def decider(self, rule):
        name = self._session.get_inputs()[0].name
        return lambda x: by_definition(rule, self._logits(self._session.run(None, {name: x})))

    def attack(self, rule, norm, effort="standard", **altered):
        problem = self.under(rule)
        threat = ThreatModel.of(norm, problem.preprocessing)
        classifier = replace(problem.classifier, **altered)
        margins, examples = confirmed_margins(classifier, self.x, threat, EFFORTS[effort])
        assert differ(self.decider(rule)(self.x), self.decider(rule)(examples)).all()
        return margins

    def verify(self, rule, norm, eps):
        problem = self.under(rule)
        parts = verifier_parts(problem, norm, 1000, find_backward(problem))
        verifier = parts.open(problem.classifier.served)
        found = verifier.verify(self.x, problem.prediction, eps, np.ones(len(self.x), bool), True)
        flipped = differ(self.decider(rule)(self.x), self.decider(rule)(found.example))
        assert flipped.tolist() == found.confirmed.tolist()
        lengths = np.linalg.norm(changes(self.x, found.example, 1, 0), ORDERS[norm], axis=1)
        assert (np.float32(lengths) <= eps).all()
        # Without the attack, a false proof cannot hide behind an example.
        alone = verifier.verify(self.x, problem.prediction, eps, np.zeros(len(self.x), bool), True)
        return found.confirmed, alone.proven


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Case(linear_model(*WIDE), random_rows(60), tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return Case(linear_model(*random_linear(5, 2, seed=3)), PLANE, tmp_path_factory.mktemp("flat"))


@pytest.fixture(scope="module")
def bent(tmp_path_factory):
    model = relu_model((2, 12, 12, 5), seed=2)
    last = next(each for each in model.graph.initializer if each.name == "w2")
    last.CopyFrom(from_array(12 * to_array(last), "w2"))  # So that it is often confident.
    return Case(model, 4 * PLANE, tmp_path_factory.mktemp("bent"))


@each_norm
def test_the_attack_finds_the_nearest_pair_of_a_linear_model(wide, norm):
    exact = top_margin(*WIDE, wide.x, 3, norm)
    np.testing.assert_allclose(wide.attack(TOP, norm), exact, rtol=2e-3, atol=1e-4)


@each_norm
@pytest.mark.parametrize("rule", [SURE, UNSURE])
def test_the_attack_finds_the_nearest_change_of_confidence(flat, rule, norm):
    assert 5 < (flat.under(rule).prediction == -1).sum() < 35
    swept = swept_margins(flat.decider(rule), flat.x, norm)
    np.testing.assert_allclose(flat.attack(rule, norm), swept, rtol=0.03, atol=1e-3)


@pytest.mark.parametrize("rule", [TOP, SURE])
def test_the_attack_on_a_network_is_near_the_sweep(bent, rule):
    swept = swept_margins(bent.decider(rule), bent.x)
    near = swept < 0.6  # Farther off, any rule's attack misses some of this network's folds.
    assert near.sum() >= 10
    assert np.mean((bent.attack(rule, "linf") < 1.02 * swept + 1e-3)[near]) >= 0.9


@pytest.mark.parametrize("rule", [TOP, SURE])
def test_the_attack_without_gradients_is_near_the_sweep(flat, rule):
    swept = swept_margins(flat.decider(rule), flat.x)
    assert np.mean(flat.attack(rule, "linf", "fast", gradients="none") < 1.05 * swept + 1e-3) >= 0.9


@pytest.mark.parametrize("rule", [TOP, SURE])
def test_the_search_by_columns_finds_the_nearest_whole_numbers(tmp_path, rule):
    x = np.round(5 * PLANE[:8])
    weight, bias = random_linear(5, 2, seed=3)
    case = Case(linear_model(weight / 5, bias), x, tmp_path, integer=[0, 1])
    steps = np.float32(np.indices((41, 41)).reshape(2, -1).T - 20)
    decide = case.decider(rule)
    exact = [
        np.abs(steps[differ(decide(row[None]), decide(row + steps))]).max(1).min() for row in x
    ]
    np.testing.assert_allclose(case.attack(rule, "linf", "fast"), exact, rtol=1e-5)


@pytest.mark.parametrize("rule", [TOP, SURE])
def test_triage_and_clever_agree_with_the_sweep(flat, rule):
    problem, swept = flat.under(rule), swept_margins(flat.decider(rule), flat.x)
    threat, eps = ThreatModel.of("linf", problem.preprocessing), np.sort(swept)[19:21].mean()
    with working(problem) as work:
        found = measure_at_eps(work, threat, float(eps), "standard")
    assert found.bounds.brittle(eps).tolist() == (swept <= eps).tolist()
    scores = [clever(problem.classifier, x, threat, Sampling(None, 2, 4, 0)) for x in flat.x[:6]]
    ratios = np.array([score.margin for score in scores]) / swept[:6]
    assert 0.6 < ratios.min() <= ratios.max() < 1.05


@pytest.mark.parametrize("rule", [TOP, SURE])
def test_the_pseudo_margins_slopes_and_the_gradient_scorer_give_the_distance(flat, rule):
    problem, swept = flat.under(rule), swept_margins(flat.decider(rule), flat.x)
    threat, near = ThreatModel.of("linf", problem.preprocessing), swept < np.median(swept)
    slopes = rival_slopes(problem.classifier, flat.x, threat.norm)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_slopes = np.where(slopes > 0, -problem.decision_scores / slopes, np.inf).min(axis=1)
    by_graph = gradient_scores(problem, 0.2, probe="at eps")
    for estimate in (by_slopes, by_graph):
        assert np.mean(np.abs(estimate / swept - 1)[near] < 0.1) >= 0.9


def test_clever_for_a_target_is_the_distance_to_that_class_coming_or_going(wide):
    problem, (weight, bias) = wide.under(TOP), WIDE
    threat, x = ThreatModel.of("linf", problem.preprocessing), wide.x[0]
    z, members = x @ weight + bias, problem.prediction[0]
    for target in (members[0], np.setdiff1d(range(8), members)[0]):
        others = np.setdiff1d(range(8), members) if target in members else members
        slopes = np.abs(weight[:, others] - weight[:, [target]]).sum(0)
        found = clever(problem.classifier, x, threat, Sampling(None, 2, 4, 0, int(target)))
        assert found.margin == pytest.approx((abs(z[others] - z[target]) / slopes).min(), rel=1e-3)


@each_norm
def test_each_top_k_row_of_a_linear_model_is_verified_as_the_closed_form_says(wide, norm):
    exact = top_margin(*WIDE, wide.x, 3, norm)
    eps = float(np.sort(exact)[29:31].mean())
    confirmed, proven = wide.verify(TOP, norm, eps)
    assert confirmed.tolist() == (exact < eps).tolist() == (~proven).tolist()


@pytest.mark.parametrize(
    ("model", "norm", "least"), [("flat", "linf", 0.9), ("flat", "l2", 0.9), ("bent", "linf", 0.75)]
)
@each_rule
def test_network_proofs_are_sound_and_decide_most_rows(request, model, least, rule, norm):
    case = request.getfixturevalue(model)
    swept = swept_margins(case.decider(rule), case.x, norm)
    eps = float(np.sort(swept)[11:13].mean())
    confirmed, proven = case.verify(rule, norm, eps)
    assert not (proven & (swept <= eps)).any()
    abstains = (case.under(rule).prediction == -1).reshape(len(proven), -1)[:, 0]
    for rows in (abstains, ~abstains):
        assert (confirmed | proven)[rows].sum() >= least * rows.sum()


@each_norm
@each_rule
def test_every_verdict_on_trees_is_that_of_enumeration(tmp_path, rule, norm):
    rng = np.random.default_rng(5)
    model, x = random_forest(rng, 3, 5, trees=4), rows_on_thresholds(rng, 16, 3)

    def flips(own, others):
        return differ(by_definition(rule, own[None]), by_definition(rule, others))

    truth = enumerated_margins(model, x, flips, ORDERS[norm], 1, np.inf)
    case = Case(model, x, tmp_path)
    for eps in (0.06, 0.2):
        confirmed, proven = case.verify(rule, norm, eps)
        assert confirmed.tolist() == (truth <= eps).tolist() == (~proven).tolist()
    if norm == "linf":
        problem = case.under(rule)
        trees = verifier_parts(problem, norm, 1000).trees(problem.classifier.served)
        lower, upper, _ = exact_margins(trees, x, problem.prediction, 1000)
        np.testing.assert_allclose([lower, upper], [truth, truth], rtol=1e-6)


def assert_verified_as_every_cell_says(case, rule):
    """The rows are whole and the thresholds halves, so these steps meet every cell within 0.6."""
    steps = np.float32(np.indices((5, 5)).reshape(2, -1).T - 2) * np.float32(0.29)
    decide = case.decider(rule)
    brittle = [differ(decide(row[None]), decide(row + steps)).any() for row in case.x]
    confirmed, proven = case.verify(rule, "linf", 0.6)
    assert confirmed.tolist() == brittle == (~proven).tolist()
    assert 0 < proven.sum() < len(proven)


def test_boosted_trees_whose_scores_move_in_small_steps_are_verified(tmp_path):
    grid = np.float32(np.indices((14, 14)).reshape(2, -1).T)
    weight, bias = random_linear(5, 2, seed=3)
    noise = np.random.default_rng(0).gumbel(size=(len(grid), 5))
    labels = ((grid / 4 - 1.6) @ weight + bias + noise).argmax(1)
    boosted = GradientBoostingClassifier(n_estimators=15, max_depth=2, random_state=0)
    model = to_onnx(boosted.fit(grid, labels), grid, options={"zipmap": False})
    case = Case(model, grid, tmp_path, lambda outputs: np.log(outputs[1]))
    for rule in (TOP, DecisionRule(min_confidence=0.6), UNSURE):
        assert_verified_as_every_cell_says(case, rule)


def test_a_forests_votes_that_tie_with_the_level_are_verified(tmp_path):
    rng = np.random.default_rng(0)
    grid = np.float32(np.indices((8, 8)).reshape(2, -1).T)
    labels = (grid.sum(1) // 5 + (rng.random(64) < 0.2)).astype(int) % 3
    forest = RandomForestClassifier(4, random_state=0).fit(grid, labels)
    assert (forest.predict_proba(grid).max(1) == 0.75).any()
    case = Case(to_onnx(forest, grid, options={"zipmap": False}), grid, tmp_path, itemgetter(1))
    assert_verified_as_every_cell_says(case, DecisionRule(min_confidence=0.75, link="votes"))
