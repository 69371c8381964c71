"""Probability in float64 NumPy."""

import statistics

import numpy as np


def logsumexp(x):
    return np.logaddexp.reduce(np.float64(x), -1)


def log_softmax(x):
    return x - logsumexp(x)[..., None]


def softmax(x):
    return np.exp(log_softmax(x))


def entropy(p):
    return -np.sum(p * np.log(p))


def chi_square(counts, p):
    """Pearson's p-value, by Wilson and Hilferty's approximation."""
    expected, freedom = counts.sum() * p, len(counts) - 1
    statistic, variance = np.sum((counts - expected) ** 2 / expected), 2 / (9 * freedom)
    return 1 - statistics.NormalDist(1 - variance, variance**0.5).cdf((statistic / freedom) ** (1 / 3))
