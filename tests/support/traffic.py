"""Simulated traffic, on which the true recall of a flag is known."""

import numpy as np
from scipy.stats import binomtest

POPULAR_INPUTS = 4


class Traffic:
    """A population of inputs, of which a few brittle ones make up `popular_share` of requests."""

    def __init__(self, brittle, popular_share, rng):
        self.brittle, self.popular_share, self.rng = brittle, popular_share, rng
        self.popular = rng.choice(np.flatnonzero(brittle), POPULAR_INPUTS, replace=False)

    def sample(self, requests):
        """The input of each."""
        is_popular = self.rng.random(requests) < self.popular_share
        ordinary = self.rng.choice(len(self.brittle), requests, replace=False)
        return np.where(is_popular, self.rng.choice(self.popular, requests), ordinary)

    def misses(self, flagged, recall):
        """Whether these flags on the whole population fall short of `recall`, counted both ways."""
        by_input = flagged[self.brittle].mean()
        weights = [(1 - self.popular_share) * self.brittle.mean(), self.popular_share]
        by_request = np.average([by_input, flagged[self.popular].mean()], weights=weights)
        return {"by input": int(by_input < recall), "by request": int(by_request < recall)}


def too_often(misses, calibrations, confidence=0.95):
    return binomtest(misses, calibrations, 1 - confidence, alternative="greater").pvalue < 0.01
