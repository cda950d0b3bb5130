"""Estimation of a true count from a random sample of reviewed windows.

Windows are drawn without replacement by priority sampling, so the first windows of a sample are a
sample too. The estimator is DISCount's ratio of true to detected counts (Perez et al., AAAI 2024),
plus the weighted residuals, which account for windows without detections.
"""

import math
from typing import NamedTuple, Self

import numpy as np

MIN_REVIEWED_WINDOWS = 5
_UNIFORM_FRACTION = 0.3  # of the sampling weight; it is distributed by area
_NEIGHBOR_WEIGHT = 0.3  # False negatives are more frequent near detections.
_SCORE_CEILING, _SCORE_POWER = 1.1, 4  # A detection's variance is (ceiling - score) ** power.
_MIN_CLASS_COUNT = 5  # Rarer classes get no more weight per detection than one of this size.
_RATIO_PRIOR = 2  # The ratio is shrunk toward 1 as if this many more detections were correct.
# The bounds allow for this many more windows whose objects are all missed, or all false. The
# sampling weights favor windows with false positives, so a sample lacks those less often.
_MISSED_PSEUDOCOUNT, _FALSE_PSEUDOCOUNT = 1.0, 0.5
_MAX_MISSED_FRACTION = 0.1  # of the count; the limit of such a window's weighted missed objects
_REVIEWED_TO_SKIPPED = 3  # A reviewed window extends the sample over fewer skipped ones than this.
_TAIL_PROBABILITY = 0.025


def compute_error_variances(
    scores: np.ndarray, labels: np.ndarray, class_counts: np.ndarray
) -> np.ndarray:
    """Return the (D,) relative variance that each detection adds to the error of its window.

    Args:
        scores, labels: (D,) of the detections.
        class_counts: (K,) detections by class in the full run. Rare classes get more weight.
    """
    class_factors = np.maximum(class_counts, _MIN_CLASS_COUNT) ** -0.5
    return (_SCORE_CEILING - scores) ** _SCORE_POWER * class_factors[labels]


def spread_to_neighbors(variances: np.ndarray) -> np.ndarray:
    """Add to each of (rows, columns) `variances` a part of the mean of its 3 x 3 neighborhood."""
    neighborhoods = np.lib.stride_tricks.sliding_window_view(np.pad(variances, 1), (3, 3))
    return variances + _NEIGHBOR_WEIGHT * neighborhoods.mean((2, 3))


def compute_sampling_weights(variances: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return (N,) weights from the windows' error variances. Any window with an area has one."""
    deviations = np.sqrt(variances) * (areas > 0)
    guided = deviations / max(deviations.sum(), 1e-12)
    return (1 - _UNIFORM_FRACTION) * guided + _UNIFORM_FRACTION * areas / areas.sum()


class WindowSample(NamedTuple):
    """An ordered sample of S out of N windows."""

    weights: np.ndarray  # (N,) 0 for a window outside the searched region
    indices: np.ndarray  # (S,) by descending priority, which is weight / uniform random number
    thresholds: np.ndarray  # (S,) the next lower priority; 0 after the last of all windows

    @classmethod
    def draw(cls, weights: np.ndarray, count: int, rng: np.random.Generator) -> Self:
        priorities = weights / (1 - rng.random(len(weights)))
        order = np.argsort(-priorities)[: np.count_nonzero(weights)]
        return cls(weights, order[:count], np.append(priorities[order[1:]], 0)[:count])

    def compute_probabilities(self, count: int) -> np.ndarray:
        """Return each window's (N,) probability of being among the first `count`."""
        return np.minimum(self.weights / max(self.thresholds[count - 1], 1e-300), 1)


class ReviewedSample(NamedTuple):
    """The part of a sample that an estimate uses, as (N,) arrays over windows."""

    probabilities: np.ndarray  # of being reviewed or skipped
    is_reviewed: np.ndarray
    is_skipped: np.ndarray  # The reviewer may have avoided these windows because of their errors.

    @classmethod
    def from_marks(cls, sample: WindowSample, is_marked: np.ndarray) -> Self:
        """Select the leading windows of `sample`, given the (S,) mask of the reviewed ones.

        The window at which the review stops counts as skipped. A reviewed window after a long gap
        was chosen by the reviewer and not by chance, so it is not used.
        """
        gains = np.cumsum(np.where(is_marked, _REVIEWED_TO_SKIPPED, -1))
        count = min(int(gains.argmax()) + 2, len(is_marked))
        states = np.zeros((2, len(sample.weights)), bool)
        states[:, sample.indices[:count]] = is_marked[:count], ~is_marked[:count]
        return cls(sample.compute_probabilities(count), states[0], states[1])

    def select(self, indices: np.ndarray) -> "ReviewedSample":
        return ReviewedSample(*(values[indices] for values in self))


class CountEstimate(NamedTuple):
    """A true count and its 95% interval."""

    estimate: int
    low: int
    high: int


def _compute_gamma_deviation(mean: float, variance: float, quantile: float) -> float:
    """Return a quantile minus the mean, of the gamma distribution with these moments."""
    from scipy.special import gammaincinv

    if mean <= 0 or variance <= 0:
        return 0
    return gammaincinv(mean**2 / variance, quantile) * variance / mean - mean


def _compute_margin(
    residuals: np.ndarray, probabilities: np.ndarray, unseen_error: float, pseudocount: float
) -> float:
    """Return how far the true sum of residuals may lie above its estimate.

    The weighted sums of the positive and of the negative residuals are skewed, so each gets a gamma
    interval, as in Fay and Feuer's interval for weighted counts. The two deviations are combined.

    Args:
        residuals, probabilities: (R,) of the reviewed windows.
        unseen_error: the weighted residual of a window with an error that the sample may lack.
        pseudocount: the number of such windows to add to the sample.
    """
    parts = np.stack([residuals, -residuals]).clip(min=0)
    means = parts @ (1 / probabilities - 1)
    variances = parts**2 @ ((1 - probabilities) / probabilities**2)
    prior_mean, prior_variance = pseudocount * unseen_error, pseudocount * unseen_error**2
    positive = prior_mean + _compute_gamma_deviation(
        means[0] + prior_mean, variances[0] + prior_variance, 1 - _TAIL_PROBABILITY
    )
    return math.hypot(positive, _compute_gamma_deviation(means[1], variances[1], _TAIL_PROBABILITY))


def _compute_cluster_size(counts: np.ndarray) -> float:
    """Return the number of objects in the window of an average object, from (N,) counts."""
    return max(counts @ counts / max(counts.sum(), 1e-12), 1)


def _estimate_from_sample(
    detected: np.ndarray, corrected: np.ndarray, is_sampled: np.ndarray, probabilities: np.ndarray
) -> tuple[float, float, float]:
    """Return the estimate and its bounds. All arguments are (N,), as for `estimate_count`."""
    seen, seen_true = detected[is_sampled], corrected[is_sampled]
    unseen, unseen_probabilities = detected[~is_sampled], probabilities[~is_sampled]
    probabilities = probabilities[is_sampled]
    expansions = 1 / probabilities - 1  # the number of unseen windows that each one represents

    ratio = 1.0
    if (represented := expansions @ seen) > 0:
        prior = _RATIO_PRIOR * represented / ((1 - probabilities) @ seen)
        ratio = (expansions @ (seen_true * (seen > 0)) + prior) / (represented + prior)
    residuals, predicted = seen_true - ratio * seen, ratio * unseen
    estimate = seen_true.sum() + max(predicted.sum() + expansions @ residuals, 0)

    # These are the weighted errors of one window whose objects are all missed, or all false.
    expansion = len(unseen) / max(unseen_probabilities.sum(), 1)
    cluster_size = _compute_cluster_size(np.concatenate([seen_true, predicted]))
    missed = max(min(expansion * cluster_size, _MAX_MISSED_FRACTION * estimate), expansion)
    false = predicted.sum() / max(unseen_probabilities @ (unseen > 0), 1)
    low = estimate - _compute_margin(-residuals, probabilities, false, _FALSE_PSEUDOCOUNT)
    high = estimate + _compute_margin(residuals, probabilities, missed, _MISSED_PSEUDOCOUNT)

    # A correction that is no larger than its standard error mostly adds noise, so it is shrunk.
    correction = estimate - seen_true.sum() - unseen.sum()
    variance = residuals**2 @ (expansions / probabilities)
    estimate -= correction * variance / max(correction**2 + variance, 1e-12)
    return estimate, max(low, seen_true.sum()), high


def estimate_count(
    detected: np.ndarray, corrected: np.ndarray, sample: ReviewedSample
) -> CountEstimate | None:
    """Estimate one class's true count in N windows, or return None if too few are reviewed.

    Args:
        detected: (N,) the number of detections in each window.
        corrected: (N,) the true counts. Only those of reviewed windows are read.
    """
    is_searched = sample.probabilities > 0
    detected, corrected = detected[is_searched], corrected[is_searched]
    probabilities, is_reviewed, is_skipped = sample.select(is_searched)
    if is_reviewed.sum() < min(MIN_REVIEWED_WINDOWS, max(len(detected), 1)):
        return None
    is_sampled = is_reviewed | is_skipped
    response_rate = is_reviewed.sum() / is_sampled.sum()
    estimate, low, high = _estimate_from_sample(
        detected, corrected, is_reviewed, probabilities * response_rate
    )
    if is_skipped.any():
        # The interval also covers skipped windows that are empty, or have many more objects.
        cluster_size = _compute_cluster_size(np.where(is_reviewed, corrected, detected))
        fewest, most = (
            np.where(is_skipped, counts, corrected)
            for counts in (0, detected + np.maximum(detected, cluster_size))
        )
        low = min(low, _estimate_from_sample(detected, fewest, is_sampled, probabilities)[1])
        high = max(high, _estimate_from_sample(detected, most, is_sampled, probabilities)[2])
    return CountEstimate(round(estimate), round(low), round(high))
