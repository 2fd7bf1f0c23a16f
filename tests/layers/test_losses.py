import jax
import numpy as np
import optax
import pytest
from jax.experimental import checkify

from nnjax import losses
from tests.helpers import assert_close, jit, normal

loss_and_gradient = jit(jax.value_and_grad(losses.cross_entropy))


def test_ignored_label_is_no_class_counted_from_the_end():
    logits = normal(2, 50257)
    loss, gradient = loss_and_gradient(logits, np.array([5, -100]))
    assert_close(loss, np.log(np.exp(logits[0]).sum()) - logits[0, 5])
    assert not np.asarray(gradient)[1].any()


@pytest.mark.parametrize("labels", [[1, -100], [[0.0, 1, 0], [0, 0, 0]]])
def test_ignored_row_may_hold_nan(labels):
    loss, gradient = loss_and_gradient(np.array([[1000, 1001, 999], [np.nan] * 3]), np.array(labels))
    assert_close(loss, 0.4076, 1e-4)
    assert_close(gradient, [[0.2447, -0.3348, 0.0900], [0, 0, 0]], 1e-4)


@pytest.mark.parametrize("labels", [[1], [[0.0, 1.0]]])
def test_impossible_class_without_weight_costs_nothing(labels):
    loss, gradient = loss_and_gradient(np.array([[-np.inf, 0]]), np.array(labels))
    assert loss == 0
    assert_close(gradient, [[0, 0]])


@pytest.mark.parametrize("label", [3, -1, 2**20])
def test_label_out_of_range_gives_nan(label):
    loss, gradient = loss_and_gradient(normal(2, 3), np.array([0, label]))
    assert np.isnan(loss)
    assert np.isnan(np.asarray(gradient)[1]).all()


def test_byte_labels_are_not_confused_with_the_ignored_one():
    total = jit(losses.cross_entropy_total)(np.zeros((1, 200)), np.array([256 - 100], np.uint8))
    assert_close(total, [np.log(200), 1])


def test_no_scored_label_gives_zero_or_a_checked_error():
    logits, labels = normal(2, 3), np.array([-100, -100])
    loss, gradient = loss_and_gradient(logits, labels)
    assert loss == 0
    assert not np.any(gradient)
    checked = jit(checkify.checkify(jax.grad(losses.cross_entropy)))
    assert "no label to score" in checked(logits, labels)[0].get()
    assert checked(logits, np.array([0, -100]))[0].get() is None


def test_smoothing_and_a_custom_ignore_index_match_optax():
    logits, labels = normal(5, 4), np.array([1, 0, 3, 0, 2])

    def both(logits):
        rows = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 4), 0.1))
        return losses.cross_entropy(logits, labels, ignore_index=0, label_smoothing=0.1), rows[::2].mean()

    assert_close(*jit(both)(logits))


def test_totals_weigh_every_token_alike():
    """One token with gradient 10, then nine with gradient 0, accumulate to 1 and not to 5."""

    def accumulated(weight):
        first = losses.cross_entropy_total(weight * np.array([[0.0, 20.0]]), np.array([0]))
        return (first + losses.cross_entropy_total(np.zeros((9, 2)), np.zeros(9, int))).mean

    assert_close(jit(jax.grad(accumulated))(0.0), 1)


@pytest.mark.parametrize(("smoothing", "ignore_index"), [(0.0, -100), (0.2, 3)])
def test_linear_cross_entropy_equals_the_loss_of_the_logits(smoothing, ignore_index):
    labels = np.array([[0, ignore_index, 6], [2, 2, ignore_index]])
    arrays = normal(2, 3, 5), normal(5, 7), normal(7)

    def separate(hidden, kernel, bias):
        return losses.cross_entropy(hidden @ kernel + bias[None, None], labels, ignore_index, smoothing)

    def together(hidden, kernel, bias):
        hidden += np.where(labels == ignore_index, np.nan, 0)[..., None]
        return losses.linear_cross_entropy(hidden, kernel, labels, ignore_index, smoothing, bias=bias)

    actual, expected = (jax.tree.leaves(jit(jax.value_and_grad(f, (0, 1, 2)))(*arrays)) for f in (together, separate))
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_linear_cross_entropy_of_odd_labels():
    loss = jit(lambda labels: losses.linear_cross_entropy(normal(2, 5), normal(5, 7), labels))
    assert np.isnan(loss(np.array([0, -1]))) and np.isnan(loss(np.array([7, 0])))
    assert loss(np.array([-100, -100])) == 0
    with pytest.raises(ValueError, match="For distributions"):
        loss(np.ones((2, 7)))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_an_ignored_row_of_nans_reaches_no_second_derivative(outer):
    logits = np.float32([[0, np.log(3)], [np.nan, np.nan]])
    hessian = outer(jax.grad(lambda x: losses.cross_entropy(x, np.array([0, -100]))))(logits)
    expected = np.zeros((2, 2, 2, 2))
    expected[0, :, 0] = np.array([[1, -1], [-1, 1]]) * 0.25 * 0.75
    np.testing.assert_allclose(hessian, expected, atol=1e-6)
