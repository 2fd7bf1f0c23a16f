import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify

from nnjax.value_checks import checked_positive


def mean_of_nonzero(x):
    return x.sum() / jnp.maximum(checked_positive((x != 0).sum(), "All are zero."), 1)


def sharded(x):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    local = jax.shard_map(
        lambda x: mean_of_nonzero(x)[None], mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
    )
    return local(jnp.tile(x, 2))[0]


@pytest.mark.parametrize(
    "function",
    [
        mean_of_nonzero,
        jax.jit(mean_of_nonzero),
        lambda x: jax.value_and_grad(jax.checkpoint(mean_of_nonzero))(x)[0],
        lambda x: jax.jvp(mean_of_nonzero, (x,), (x,))[0],
        lambda x: jax.vmap(mean_of_nonzero)(jnp.stack([x, jnp.ones(2)]))[0],
        lambda x: jax.lax.map(mean_of_nonzero, x[None])[0],
        pytest.param(sharded, marks=pytest.mark.slow),
    ],
)
def test_it_raises_only_under_checkify_and_leaves_no_effect(function):
    good, bad = jnp.array([0.0, 3.0]), jnp.zeros(2)
    assert (function(good), function(bad)) == (3, 0)
    assert not jax.make_jaxpr(function)(bad).effects
    checked = jax.jit(checkify.checkify(function))
    assert checked(good)[0].get() is None
    assert "All are zero" in checked(bad)[0].get()
