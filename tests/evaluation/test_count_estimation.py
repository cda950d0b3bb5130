import numpy as np
import pytest

from fred.evaluation.count_estimation import (
    ReviewedSample,
    WindowSample,
    compute_error_variances,
    compute_sampling_weights,
    estimate_count,
    spread_to_neighbors,
)

WINDOW_COUNT, SAMPLE_SIZE, SEED_COUNT = 196, 40, 200


def make_population(error_type):
    """Return the (N,) detected and true counts."""
    rng = np.random.default_rng(1)
    true = (rng.random(WINDOW_COUNT) < 0.6) * rng.poisson(6, WINDOW_COUNT)
    detected = rng.binomial(true, 0.95) + rng.poisson(0.03 * true + 0.02)
    is_affected = rng.permutation(WINDOW_COUNT) < 8
    if error_type == "false_clusters":
        detected += 12 * is_affected
    elif error_type == "missed_clusters":
        true += 12 * is_affected
    elif error_type == "double_counts":
        detected += true
    elif error_type == "rare_class":
        true, detected = 1 * is_affected, is_affected * rng.integers(0, 2, WINDOW_COUNT)
    elif error_type == "undetected_class":
        true, detected = 2 * is_affected, 0 * detected
    return detected.astype(float), true.astype(float)


def compute_weights(detected):
    variances = spread_to_neighbors(detected.reshape(14, 14)).ravel()
    return compute_sampling_weights(variances, np.ones(WINDOW_COUNT))


def run_audits(detected, true, review):
    """Return the estimates, and the fraction of intervals that contain the true count."""
    weights, results = compute_weights(detected), []
    for seed in range(SEED_COUNT):
        sample = WindowSample.draw(weights, SAMPLE_SIZE, np.random.default_rng(seed))
        is_marked = review(np.abs(true - detected)[sample.indices])
        corrected = detected.copy()  # An unreviewed window still holds its detections.
        corrected[sample.indices[is_marked]] = true[sample.indices[is_marked]]
        results.append(
            estimate_count(detected, corrected, ReviewedSample.from_marks(sample, is_marked))
        )
    estimates, low, high = np.array([result for result in results if result]).T
    assert ((low <= estimates) & (estimates <= high)).all()
    return estimates, np.mean((low <= true.sum()) & (true.sum() <= high)), np.mean(high - low)


def review_all(errors):
    return np.ones(len(errors), bool)


def test_inclusion_frequencies_match_the_stated_probabilities():
    weights, rng = np.array([0, 0.01, 0.04, 0.1, 0.15, 0.2, 0.5]), np.random.default_rng(0)
    inverse_sums = np.zeros(len(weights))
    for _ in range(6000):
        sample = WindowSample.draw(weights, 5, rng)
        indices = sample.indices[:3]
        inverse_sums[indices] += 1 / sample.compute_probabilities(3)[indices]
    assert inverse_sums / 6000 == pytest.approx(np.sign(weights), abs=0.12)


def test_weights_favor_dense_uncertain_and_rare_windows_and_exclude_none():
    variances = compute_error_variances(np.array([0.9, 0.4, 0.4]), np.array([0, 0, 1]), [100, 1])
    assert (np.diff(variances) > 0).all()
    weights = compute_sampling_weights(np.array([0, 0, 1, 4.0]), np.array([0, 1, 1, 1]))
    assert weights[0] == 0 and (np.diff(weights) > 0).all()


@pytest.mark.parametrize(
    "error_type",
    [
        "noise",
        "false_clusters",
        "missed_clusters",
        "double_counts",
        "rare_class",
        "undetected_class",
    ],
)
def test_interval_covers_the_true_count(error_type):
    detected, true = make_population(error_type)
    estimates, coverage, width = run_audits(detected, true, review_all)
    assert coverage >= 0.92
    if error_type in ("false_clusters", "double_counts"):
        assert np.abs(estimates - true.sum()).mean() < 0.6 * abs(detected.sum() - true.sum())
    assert width < 0.5 * true.sum() + 50


@pytest.mark.parametrize("error_type", ["false_clusters", "missed_clusters"])
@pytest.mark.parametrize(
    "review",
    [lambda errors: errors < 5, lambda errors: np.cumsum(errors >= 5) == 0],
    ids=["skips_hard_windows", "stops_at_first_hard_window"],
)
def test_interval_covers_the_true_count_if_hard_windows_are_avoided(error_type, review):
    assert run_audits(*make_population(error_type), review)[1] >= 0.92


def test_full_review_is_exact():
    detected, true = make_population("missed_clusters")
    sample = WindowSample.draw(compute_weights(detected), 1000, np.random.default_rng(0))
    reviewed = ReviewedSample.from_marks(sample, np.ones(WINDOW_COUNT, bool))
    assert estimate_count(detected, true, reviewed) == (true.sum(),) * 3


def test_windows_after_a_long_gap_are_not_used():
    detected, true = make_population("noise")
    sample = WindowSample.draw(compute_weights(detected), 40, np.random.default_rng(0))
    reviewed = ReviewedSample.from_marks(sample, np.isin(np.arange(40), [0, 1, 3, 4, 30]))
    assert np.flatnonzero(reviewed.is_reviewed[sample.indices]).tolist() == [0, 1, 3, 4]
    assert np.flatnonzero(reviewed.is_skipped[sample.indices]).tolist() == [2, 5]
    assert estimate_count(detected, true, reviewed) is None
