"""Whatever a model is composed of, it is refused or it is right, by brute force."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import calibration
from calibration.graph.parity import Parity
from calibration.graph.to_forest import splits
from calibration.graph.to_layers.rules import RULES
from calibration.workflows import verify
from guard import GuardError
from support.composed import CORES, ENCODERS, HEADS, Composed, pooling, trees
from support.graphs import save

pytestmark = pytest.mark.slow

EPS = 0.08


def verified(composed, x, folder):
    path = save(composed.model, folder)
    return calibration.verify(path, composed.data(x), eps=EPS, effort="fast", **composed.options)


def kinds(decisions):
    """For each row, the first row that has its decision."""
    rows = [str(each) for each in decisions.tolist()]
    return [rows.index(each) for each in rows]


@pytest.mark.parametrize("head", HEADS)
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6))
def test_a_model_is_refused_or_right(tmp_path_factory, head, seed):
    rng = np.random.default_rng([seed, list(HEADS).index(head)])
    encoder, core = (str(rng.choice(list(each))) for each in (ENCODERS, CORES))
    composed = Composed(ENCODERS[encoder], CORES[core], HEADS[head], rng)
    x = np.float32(rng.uniform(1, 2, (12, 2)))
    try:
        found = verified(composed, x, tmp_path_factory.mktemp("composed"))
    except GuardError as error:
        refusal = str(error)
    else:
        refusal = None
    if refusal is not None:
        assert not composed.supported, (encoder, core, refusal)
        assert " --" in refusal
        return

    own, confirmed = composed.decide(x), found.confirmed
    assert kinds(found.prediction) == kinds(own), (encoder, core)
    assert not (found.proven & composed.brittle(x, EPS)).any(), (encoder, core)
    assert confirmed[composed.brittle(x, 0.9 * EPS)].all(), (encoder, core)
    if confirmed.any():
        assert np.abs(found.example - x)[confirmed].max() <= EPS + 1e-6
        flipped = (composed.decide(found.example[confirmed]) != own[confirmed]).any(axis=1)
        assert flipped.all(), (encoder, core)


def with_a_weak_pool(monkeypatch):
    real = RULES["AveragePool"]
    monkeypatch.setitem(RULES, "AveragePool", lambda site, x: site.stack.times(real(site, x), 0.3))
    return lambda *given: pooling(*given, pool="AveragePool")


def without_relus(monkeypatch):
    monkeypatch.setitem(RULES, "Relu", lambda _, x: x)
    return pooling


def with_shifted_splits(monkeypatch):
    real = splits.holds
    monkeypatch.setattr(splits, "holds", lambda mode, values, cut: real(mode, values, cut + 0.06))
    return trees


def false_proofs(core, folder):
    """How many come out, over a few models. A run that stops gives none."""
    count = 0
    for seed in range(3):
        rng = np.random.default_rng(seed)
        composed = Composed(ENCODERS["plain"], core, HEADS["words"], rng)
        x = np.float32(rng.uniform(1, 2, (60, 2)))
        try:
            count += (verified(composed, x, folder).proven & composed.brittle(x, EPS)).sum()
        except GuardError as error:
            assert "proven robust" in str(error)  # noqa: PT017
    return count


@pytest.mark.parametrize("broken", [with_a_weak_pool, without_relus, with_shifted_splits])
def test_a_broken_reading_gives_no_false_proof(tmp_path, monkeypatch, broken):
    core = broken(monkeypatch)
    # Without gradient steps before them, the proofs alone stand between a row and its verdict.
    monkeypatch.setattr(verify, "find_backward", lambda _: None)
    assert not false_proofs(core, tmp_path)

    for check in ("check_network", "check_forest"):
        monkeypatch.setattr(Parity, check, lambda *_: None)
    with_the_attack_alone = false_proofs(core, tmp_path)
    monkeypatch.setattr(verify, "attack_proven_rows", lambda *_: None)
    assert with_the_attack_alone < false_proofs(core, tmp_path)
