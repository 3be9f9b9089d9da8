"""The guarantee, simulated through the split, the augmentation, the head and the threshold."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from calibration.config import CalibrateSettings
from calibration.inputs.problem import load_problem
from calibration.running.work import working
from calibration.scorers.augmentation import Augmenter
from calibration.scorers.inputs import gather_scorer_inputs
from calibration.scorers.pseudo import fit_head
from calibration.scorers.quantile_map import QuantileMap
from calibration.scorers.runner import Exposed, ScorerRunner
from calibration.scorers.training_set import build_training_set
from calibration.stats.rules import HeldOut, threshold_at
from calibration.stats.split import split_rows
from calibration.stats.threshold import brittle_rows_needed
from guard.detection.scorers import ScorerGraphs
from support.graphs import random_rows, relu_model, save
from support.measuring import attack

pytestmark = pytest.mark.slow
TRAFFIC, SAMPLE = 3000, 160
RECALL, CONFIDENCE = 0.8, 0.9


@pytest.fixture(scope="module")
def short_of_the_promise(tmp_path_factory):
    """A function that counts such calibrations. The head can learn its rows only by heart."""
    network = relu_model((100, 4, 2), seed=3)
    model, x = save(network, tmp_path_factory.mktemp("leakage")), random_rows(TRAFFIC, 100)
    traffic, margin = load_problem(model, x), attack(model, x, "linf")["margin"]
    eps = float(np.quantile(margin, 0.3))
    settings = CalibrateSettings(eps, "linf", "standard", features="h0")
    inputs, served = gather_scorer_inputs(traffic, settings), ScorerRunner(traffic)
    exposed, needed = Exposed(inputs.features), brittle_rows_needed(RECALL, CONFIDENCE)

    def recall(rng):
        drawn = rng.choice(TRAFFIC, SAMPLE, replace=False)
        sample = replace(traffic, dataset=traffic.dataset.take(drawn), logits=traffic.logits[drawn])
        own = margin[drawn]
        split = split_rows(own, np.arange(SAMPLE), eps, "auto", needed, rng, has_gradients=True)
        with working(sample) as work:
            training_set = build_training_set(
                work, served, inputs, split.fit, own[split.fit], settings, rng
            )
        head = fit_head(training_set, rng)
        quantile_map = QuantileMap(training_set.distances(head).min(axis=1), own[split.fit])
        score = served.scores(ScorerGraphs(head.export(quantile_map)), exposed, np.arange(TRAFFIC))
        rows = HeldOut(score[drawn[split.held_out]], own[split.held_out], split.unseen)
        return np.mean(score[margin <= eps] <= threshold_at(rows, eps, RECALL, CONFIDENCE))

    def count(calibrations):
        recalls = np.array([recall(np.random.default_rng(n)) for n in range(calibrations)])
        print(f"{np.sum(recalls < RECALL)} of {calibrations} fall short; mean {recalls.mean():.1%}")
        return int(np.sum(recalls < RECALL))

    return count


def too_many(misses, calibrations):
    return binomtest(misses, calibrations, 1 - CONFIDENCE, alternative="greater").pvalue < 0.01


def test_the_promise_holds_with_an_augmented_head(short_of_the_promise):
    assert not too_many(short_of_the_promise(60), 60)


def test_it_fails_if_held_out_rows_leak_into_the_augmentation(short_of_the_promise, monkeypatch):
    make = Augmenter.rows
    monkeypatch.setattr(
        Augmenter, "rows", lambda self, _, *rest: make(self, np.arange(SAMPLE), *rest)
    )
    assert too_many(short_of_the_promise(60), 60)
