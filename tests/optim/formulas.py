"""The update rules in NumPy float64, and a loop that runs an optimizer beside them."""

from collections import defaultdict

import jax
import numpy as np
import optax

from tests.helpers import jit, normal

DEFAULT = [(3.4445, -4.7750, 2.0315)] * 5


def polynomial_of_svd(matrix, schedule=DEFAULT, eps=1e-7):
    u, s, vt = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
    s = s / (np.linalg.norm(s) + eps)
    for a, b, c in schedule:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


def relative_error(result, matrix):
    expected = polynomial_of_svd(matrix)
    return np.linalg.norm(np.asarray(result, float) - expected) / np.linalg.norm(expected)


def plain_iteration(matrix, dtype):
    """The customary Newton-Schulz on a float32 matrix, with each product and each sum rounded to `dtype`."""
    if matrix.shape[0] > matrix.shape[1]:
        return plain_iteration(matrix.T, dtype).T

    def rounded(x):
        return x.astype(dtype).astype(np.float32)

    x = rounded(matrix / ((matrix**2).sum() ** 0.5 + 1e-7))
    for a, b, c in DEFAULT:
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(rounded(b * gram + c * rounded(gram @ gram)) @ x))
    return x


def sgd(name, p, g, state, t):
    return g


def sgd_momentum(name, p, g, state, t, beta=0.9):
    state["v"] = beta * state["v"] + (1 - beta) * g
    return state["v"]


def adam(name, p, g, state, t, b1=0.9, b2=0.999, eps=1e-8):
    state["m"] = b1 * state["m"] + (1 - b1) * g
    state["v"] = b2 * state["v"] + (1 - b2) * g**2
    return state["m"] / (1 - b1**t) / (np.sqrt(state["v"] / (1 - b2**t)) + eps)


def adamw(name, p, g, state, t, weight_decay=0.01, **options):
    return adam(name, p, g, state, t, **options) + weight_decay * p


def muon(name, p, g, state, t, momentum=0.95, nesterov=True, ns_steps=5, ns_eps=1e-7):
    state["v"] = momentum * state["v"] + g
    u = g + momentum * state["v"] if nesterov else state["v"]
    if u.ndim < 2 or min(u.shape) == 1:
        return u
    return 0.2 * max(u.shape) ** 0.5 * polynomial_of_svd(u, DEFAULT[:1] * ns_steps, ns_eps)


def muon_adamw(name, p, g, state, t, weight_decay=0.01, adamw_scale=1, b2=0.999, **options):
    if name in ("up", "down"):
        return muon(name, p, g, state, t, **options) + weight_decay * p
    return adamw_scale * adam(name, p, g, state, t, b2=b2) + weight_decay * p


SHAPES = {"up": (4, 6), "down": (6, 4), "embedding": (5, 4), "column": (3, 1), "bias": (4,), "temperature": ()}


def random_tree(seed, dtype=np.float32, shapes=SHAPES):
    return {name: np.asarray(normal(*shape, seed=seed)).astype(dtype) for name, shape in shapes.items()}


def follow(rule, params, gradients, rate, **options):
    """The parameters after one step of `rule` for each gradient, with `rate(steps done)`."""
    params = {name: np.asarray(p, float) for name, p in params.items()}
    states = {name: defaultdict(float) for name in params}
    for done, grads in enumerate(gradients):
        for name, p in params.items():
            direction = rule(name, p, np.asarray(grads[name], float), states[name], done + 1, **options)
            params[name] = p - rate(done) * direction
    return params


def train(optimizer, params, gradients):
    """The parameters and state after one step for each gradient. `scan` insists that the state keeps its types."""

    def step(carry, grads):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *gradients)
    return jit(lambda params, grads: jax.lax.scan(step, (params, optimizer.init(params)), grads)[0])(params, stacked)


def first_update(optimizer, grads):
    """The first update, with the gradients as the parameters too."""
    return jit(lambda grads: optimizer.update(grads, optimizer.init(grads), grads)[0])(grads)


def assert_trees_close(actual, expected, tolerance):
    def check(path, a, b):
        np.testing.assert_allclose(
            np.asarray(a, float), np.asarray(b, float), rtol=0, atol=tolerance, equal_nan=False, err_msg=str(path)
        )

    jax.tree.map_with_path(check, actual, expected)
