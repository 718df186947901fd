"""Associative memory: learning rules, recall, attractors and capacity."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import hadamard
from scipy.special import erfc

import jaxnet as jn
from tests.helpers import assert_close

PATTERNS = np.random.default_rng(0).choice([-1, 1], (4, 8, 12))
CUES = PATTERNS * np.random.default_rng(1).choice([-1, 1], PATTERNS.shape, p=[0.12, 0.88])
ORTHOGONAL_PATTERNS = np.array([[1, 1, 1, 1, -1, -1, -1, -1], [1, 1, -1, -1, 1, 1, -1, -1]])


@pytest.mark.parametrize(
    ("patterns", "count", "energy", "weak", "strong", "cycling_count"),
    [([1, 1], 2, -1, 3, 1, 2), ([1, 1, 1, 1], 2, -6, 11, 5, 6), (ORTHOGONAL_PATTERNS, 4, -24, 121, 25, 156)],
)
def test_enumeration_gives_known_energies_and_basin_sizes(patterns, count, energy, weak, strong, cycling_count):
    attractors = jn.attractors(jn.Memory(patterns), order="parallel")
    assert attractors.energies.tolist() == [energy] * count
    assert attractors.weak.tolist() == [weak] * count
    assert attractors.strong.tolist() == [strong] * count
    assert attractors.restless == cycling_count


def test_weight_conditions_predict_convergence():
    network = jn.DiscreteHopfield(ORTHOGONAL_PATTERNS.T @ ORTHOGONAL_PATTERNS, order="parallel")
    assert jn.attractors(network).restless == 0 and jn.weight_conditions(network).parallel_converges
    hebb_conditions = jn.weight_conditions(jn.Memory(ORTHOGONAL_PATTERNS))
    assert hebb_conditions.serial_converges and not hebb_conditions.parallel_converges and hebb_conditions.stable.all()
    self_inhibiting = jn.weight_conditions(jn.DiscreteHopfield([[-2, 1], [1, 0]]), [[1, 1]])
    assert self_inhibiting.symmetric and not self_inhibiting.serial_converges and not self_inhibiting.stable.any()


def test_attractors_include_negatives_and_spurious_states():
    memory = jn.Memory(hadamard(16)[[1, 2, 4]])
    attractors = jn.attractors(memory)
    assert attractors.energies.tolist() == [-104] * 6 + [-72] * 8
    assert (attractors.strong <= attractors.reached).all() and (attractors.reached <= attractors.weak).all()
    assert sorted(memory.examine(attractors.states).ending) == ["negative"] * 3 + ["pattern"] * 3 + ["spurious"] * 8
    sampled = jn.attractors(memory, samples=4000)
    assert_close(sampled.reached / 4000, attractors.reached / 2**16, 0.02)


def test_hebb_capacity_matches_theory():
    curve = jn.capacity(500, [0.05, 0.10, 0.138, 0.16, 0.20])
    np.testing.assert_allclose(curve.bit_error, erfc(np.sqrt(499 / (2 * (curve.loads * 500 - 1)))) / 2, atol=1e-3)
    assert curve.overlap[1] > 0.99 and curve.overlap[-1] < 0.7 and 0.1 <= curve.at(0.02) < 0.16
    assert len(jn.plot.capacity(curve).lines[0].get_xdata()) == 5
    plt.close("all")


@pytest.mark.parametrize("rule", ["hebb", "storkey", "projection", "dense"])
def test_recall_restores_noisy_and_partial_cues(rule):
    memory, is_known = jn.Memory(PATTERNS[:2], rule).add(PATTERNS[2]).add(PATTERNS[3:]), np.arange(12) < 6
    for cues in (CUES, PATTERNS * is_known, np.where(is_known, PATTERNS, np.nan)):
        np.testing.assert_array_equal(memory.recall(cues), PATTERNS)
        assert rule == "dense" or (memory.recall(cues, continuous=True) == PATTERNS).all()
    assert memory.examine(CUES).pattern.tolist() == [0, 1, 2, 3]


def test_add_preserves_earlier_patterns():
    weights = jn.Memory([1, 1, -1, -1]).add([1, -1, 1, -1]).weights
    np.testing.assert_array_equal(weights, -2 * np.eye(4)[::-1])


def test_storkey_weights_match_elementwise_formula():
    rows, expected = PATTERNS[:, 0, :5], np.zeros((5, 5))
    for x in rows:
        h = (expected @ x)[:, None] - expected * x
        expected = (expected + (np.outer(x, x) - x[:, None] * h.T - h * x) / 5) * (1 - np.eye(5))
    assert_close(jn.Memory(rows, "storkey").weights, expected, 1e-12)


def test_projection_rule_stores_correlated_patterns_that_hebb_rule_cannot():
    correlated = np.where(np.random.default_rng(0).random((6, 96)) < 0.1, -1, 1)
    patterns = [*correlated, correlated[0]]
    stable = [jn.weight_conditions(jn.Memory(patterns, rule)).stable for rule in ("projection", "hebb")]
    assert stable[0].all() and not stable[1].any()


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 1, bool), (0, 255, np.uint8), (0, 1, np.float32)])
def test_recall_preserves_levels_and_dtype(low, high, dtype):
    images, cues = (np.where(bipolar > 0, high, low).astype(dtype) for bipolar in (PATTERNS, CUES))
    recalled = jn.Memory(images).recall(np.ma.masked_array(cues, np.broadcast_to(np.arange(12) < 2, cues.shape)))
    assert recalled.dtype == dtype and (recalled == images).all()


def test_graded_patterns_require_dense_rule():
    graded = np.random.default_rng(0).random((4, 8, 12)) * [[[10]], [[50]], [[100]], [[255]]]
    with pytest.raises(jn.InputError, match="rule='dense'"):
        jn.Memory(graded)
    result = jn.Memory(graded, "dense").examine(np.where(np.arange(12) < 6, graded + 1, np.nan))
    assert_close(result.states, graded, 1e-3)
    assert set(result.ending) == {"pattern"}


def test_examine_reports_cycles_and_negatives():
    assert jn.Memory([1, 1]).examine([[1, -1], [-1, -1]], order="parallel").ending.tolist() == ["cycle", "negative"]


def test_recall_rate_decreases_with_flipped_fraction():
    assert jn.Memory(PATTERNS).recall_rates([0, 0.1, 0.9]).mean(1).tolist() == [1, 1, 0]


def test_plots_show_cues_states_and_basin_sizes():
    ax = jn.plot.recall(jn.Memory(PATTERNS).examine(CUES))
    np.testing.assert_array_equal([image.get_array() for image in ax.images], [*CUES, *PATTERNS])
    bars = jn.plot.basin_sizes(jn.attractors(jn.Memory([1, 1]), order="parallel")).patches
    assert [bar.get_height() for bar in bars] == [0.75, 0.75, 0.25, 0.25]
    plt.close("all")


def test_cue_with_wrong_shape_raises():
    with pytest.raises(jn.InputError, match=r"shape \(8, 12\)"):
        jn.Memory(PATTERNS).recall(np.ones(96))


# The patterns overlap in most pixels, so a cue with misinterpreted levels recalls the wrong one.
NESTED_PATTERNS = np.where(np.arange(96) < np.array([[20], [40], [60], [80]]), 1, -1).reshape(PATTERNS.shape)
LEVELS = [(-1, 1), (0, 1), (0, 255), (False, True), (1, 2)]


def apply_levels(patterns, levels):
    return np.where(patterns > 0, levels[1], levels[0])


@pytest.mark.parametrize("rule", ["projection", "dense"])
def test_cue_with_other_levels_recalls_its_pattern_or_raises(rule):
    noise = np.random.default_rng(0).normal(0, 0.1, NESTED_PATTERNS.shape)
    for stored_levels, cue_levels in itertools.product(LEVELS, LEVELS):
        memory = jn.Memory(apply_levels(NESTED_PATTERNS, stored_levels), rule)
        exact = apply_levels(NESTED_PATTERNS, cue_levels)
        for cues in (exact, exact + noise * (int(cue_levels[1]) - cue_levels[0])):
            try:
                np.testing.assert_array_equal(memory.recall(cues), memory.patterns, f"{stored_levels} {cue_levels}")
            except jn.InputError as error:
                assert stored_levels != cue_levels and "stored levels" in str(error)
                has_standard_levels = cues is exact and cue_levels != (1, 2)
                is_ambiguous = (stored_levels, cue_levels) == ((-1, 1), (0, 1))  # 0 may mean unknown or off
                assert not has_standard_levels or is_ambiguous


def test_graded_cue_on_another_scale_raises():
    graded = np.random.default_rng(0).random(PATTERNS.shape) * [[[100]], [[150]], [[200]], [[255]]]
    with pytest.raises(jn.InputError, match="matches pattern 1"):
        jn.Memory(graded, "dense").recall(graded / 255)


def test_random_analog_cues_are_not_rejected_as_misscaled():
    cues = np.random.default_rng(0).normal(size=(4, *PATTERNS.shape[1:]))
    memory = jn.Memory(PATTERNS)
    for analog in (cues, -0.5 * CUES, CUES + 0.1 * cues):
        np.testing.assert_array_equal(memory.recall(analog), memory.recall(np.sign(analog)))


def test_frames_are_aligned_with_stored_labels():
    frame = pd.DataFrame(PATTERNS.reshape(4, -1)).add_prefix("pixel")
    memory = jn.Memory(frame[:2]).add(frame.iloc[2, ::-1]).add(frame.iloc[3:, ::-1])
    np.testing.assert_array_equal(memory.patterns, frame)
    cues = frame.astype("Int64").mask(np.broadcast_to(np.arange(96) < 20, frame.shape)).iloc[:, ::-1]
    np.testing.assert_array_equal(memory.recall(cues), frame)
    images = [pd.DataFrame(image).add_prefix("column") for image in PATTERNS]
    shuffled = [image.iloc[::-1, ::-1] for image in images]
    np.testing.assert_array_equal(jn.Memory([images[0], *shuffled[1:]]).recall(shuffled), PATTERNS)
    with pytest.raises(jn.InputError, match="labels of `cues`"):
        memory.recall(frame.add_prefix("other"))
