"""`attention` in the shape that Flax's own attention layers call."""

from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.attention.api import attention


def flax_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """An `attention_fn` for Flax's `MultiHeadAttention` (Linen or NNX) that runs `attention` with these `options`.

    Masks are given here, as `causal=True` and so on. A mask array, a bias or attention dropout raises, as each needs
    the matrix of scores; so does `decode=True`, for which Flax passes a mask array.
    """

    def attention_fn(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        module: Any = None,
        is_causal: bool = False,
        **unused: Any,
    ) -> jax.Array:
        if bias is not None or mask is not None:
            raise ValueError(
                "This attention_fn takes no mask or bias array. Describe the mask instead, as in "
                "flax_attention_fn(causal=True), with window, segment_ids or alibi_slopes as needed."
            )
        if (dropout_rate > 0 and not deterministic) or module is not None:
            raise ValueError("This attention_fn never holds the weights: set dropout_rate=0 and sow_weights=False.")
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (query, key, value))  # Flax allows any batch axes
        causal: dict[str, Any] = {"causal": True} if is_causal else {}
        if is_causal:  # Flax's queries are the first positions, and see none of the later keys.
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        return attention(q, k, v, **options | causal).reshape(query.shape)

    return attention_fn
