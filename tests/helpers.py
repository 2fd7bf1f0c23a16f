"""Random inputs and weights, and the checks that every component must pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnjax import GPTConfig, MLPConfig, ViTConfig
from nnjax.models import build_model

TRANSFORMER = {"d_model": 8, "num_heads": 2, "d_ff": 12, "num_layers": 2}

# Tests run each program once on tiny arrays, so LLVM's optimisations would only cost time.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def randomized(make, seed=0):
    """`make()` with random float32 weights, so that no zero bias or unit scale hides a fault."""
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda leaf: (0.4 * random.standard_normal(leaf.shape)).astype(np.float32), jax.eval_shape(make)
    )


def random_model(config):
    model = randomized(lambda: build_model(config))
    for path, variable in nnx.iter_graph(model):
        if path[-1:] == ("variance",):
            variable.set_value(abs(variable.get_value()) + 0.5)
    return model


def gpt_config(**options):
    return GPTConfig(**{**TRANSFORMER, "vocab_size": 11, "seq_len": 8, "dtype": "float32", **options})


def vit_config(**options):
    defaults = {"image_size": (4, 6), "channels": 3, "patch_size": 2, "num_classes": 5, "dtype": "float32"}
    return ViTConfig(**{**TRANSFORMER, **defaults, **options})


def mlp_config(**options):
    return MLPConfig(**{"image_size": (4, 6), "channels": 3, "num_classes": 5, "hidden_sizes": (7, 9), **options})


def cast(tree, dtype):
    return jax.tree.map(
        lambda leaf: np.asarray(leaf).astype(dtype) if jnp.issubdtype(leaf.dtype, np.floating) else leaf, tree
    )


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected value, or of 1."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    assert abs(actual - expected).max() <= tolerance * max(1, abs(expected).max())


def assert_gradient_matches_differences(gradient, function, point, step=1e-6):
    """Compare each leaf of `gradient` with central differences of a NumPy function along a random direction."""
    leaves, structure = jax.tree.flatten(point)
    for index, (leaf, slope) in enumerate(zip(leaves, jax.tree.leaves(gradient), strict=True)):
        direction = normal(*leaf.shape, seed=index + 1)
        ahead, behind = (
            function(structure.unflatten([*leaves[:index], leaf + sign * step * direction, *leaves[index + 1 :]]))
            for sign in (1, -1)
        )
        assert_close(np.sum(np.asarray(slope) * direction), (ahead - behind) / (2 * step), 1e-6)
