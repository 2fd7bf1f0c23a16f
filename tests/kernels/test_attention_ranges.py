"""Block ranges against the dense mask, and the online softmax against the plain one."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from pallas_kernels import finish_softmax, merge_softmax
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.ranges import alibi_reach, block_ranges
from tests.kernels.attention_oracle import random_ids, random_inputs, visible


@pytest.mark.parametrize("kind", [None, "sorted", "shuffled", "scattered"])
@pytest.mark.parametrize("transposed", [False, True])
def test_ranges_hold_every_visible_block_and_little_else(kind, transposed):
    rng = np.random.default_rng(0)
    visited = needed = 0
    for _ in range(12):
        causal, window = rng.random() < 0.5, None if rng.random() < 0.5 else int(rng.integers(1, 100))
        ids = None if kind is None else random_ids(rng, 1, 203, kind)
        mask = Mask.describe(171, 203, causal, window, None if ids is None else jnp.asarray(ids))
        seen, same = visible(171, 203, causal, window, ids)[0][0], visible(171, 203, segment_ids=ids)[0][0]
        if transposed:
            mask, seen, same = mask.transposed(), seen.T, same.T
        for index, (start, stop, pure_start, pure_stop) in enumerate(np.asarray(block_ranges(mask, 16, 8))[0, 0]):
            rows = slice(16 * index, 16 * index + 16)
            blocks = np.unique(np.flatnonzero(seen[rows].any(0)) // 8)
            assert 0 <= start < stop <= -(-mask.columns // 8)
            assert all(start <= block < stop for block in blocks)
            assert same[rows, 8 * pure_start : 8 * pure_stop].all()
            visited, needed = visited + stop - start, needed + max(len(blocks), 1)
    assert visited <= needed * {None: 1, "sorted": 1.02, "shuffled": 1.02, "scattered": 1.1}[kind]


def test_alibi_reach_drops_less_than_a_rounding_error():
    q, k, _, _ = random_inputs(1, 600, 600, 4, 2, 16, jnp.float32)
    slopes = np.float32([[2, 0.5, 0.1, 0]])
    reach = np.asarray(alibi_reach(q, k, jnp.asarray(slopes), 0.25))[0]
    distance = visible(600, 600)[1]
    assert reach[2] < 500 and reach[3] == np.inf
    for head in range(4):
        weights = np.exp(
            0.25 * np.float64(q[0, :, head]) @ np.float64(k[0, :, head // 2]).T - slopes[0, head] * distance
        )
        assert ((weights * (distance > reach[head])).sum(1) / weights.sum(1)).max() < 2**-24


def state(scores, values):
    maximum = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - maximum)
    return tuple(jnp.asarray(x) for x in (maximum, weights.sum(-1, keepdims=True), weights @ values))


@pytest.mark.parametrize("cut", [0, 3, 7])
def test_merging_any_partition_gives_the_softmax(cut):
    rng = np.random.default_rng(0)
    scores, values = 1000 + rng.integers(-20, 20, (5, 7)) / 4, rng.standard_normal((7, 2))
    merged = merge_softmax(*state(scores[:, :cut], values[:cut]), *state(scores[:, cut:], values[cut:]))
    weights = np.exp(scores - 1000)
    np.testing.assert_allclose(finish_softmax(merged), weights @ values / weights.sum(1, keepdims=True), atol=1e-6)


def test_two_empty_states_merge_to_an_empty_one():
    empty = state(np.zeros((1, 0)), np.zeros((0, 2)))
    for actual, expected in zip(merge_softmax(*empty, *empty), empty, strict=True):
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(finish_softmax(empty), 0)


@pytest.mark.parametrize(("mass", "total"), [(0, 1), (-1, 1), (np.nan, 1), (np.inf, 1), (1, np.inf)])
def test_checkify_reports_a_bad_state(mass, total):
    error, _ = checkify.checkify(finish_softmax)(tuple(jnp.float32([x]) for x in (0, mass, total)))
    assert "positive, finite mass" in error.get()
