"""Whether a call to `attention` makes sense, and which backends can serve it."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import backends

_HALF = (jnp.bfloat16, jnp.float16)


class Call(NamedTuple):
    """The arguments of `attention`. Only the arrays' shapes and dtypes are read."""

    q: Any
    k: Any
    v: Any
    causal: bool
    segment_ids: Any
    alibi_slopes: Any
    window: int | None
    scale: Any
    deterministic: bool

    def check(self) -> None:
        q, k, v = self[:3]
        shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
        if not q.ndim == k.ndim == v.ndim == 4:
            raise ValueError(f"attention takes arrays shaped [batch, length, heads, width], not {shapes}.")
        if k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or q.shape[3] == 0:
            raise ValueError(f"k and v need one shape, with q's batch and its nonzero width, but got {shapes}.")
        if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
            raise ValueError(
                f"{q.shape[2]} query heads do not divide among {k.shape[2]} key heads. "
                f"The axes are [batch, length, heads, width]; got {shapes}."
            )
        if len({jax.dtypes.canonicalize_dtype(x.dtype) for x in (q, k, v)}) > 1 or not jnp.issubdtype(
            q.dtype, jnp.floating
        ):
            raise ValueError(f"q, k and v need one floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}; cast them.")
        window, ids, slopes = self.window, self.segment_ids, self.alibi_slopes
        if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1):
            raise ValueError(f"window must be a constant integer of 1 or more, or None; got {window!r}.")
        if q.shape[1] > k.shape[1] and (self.causal or window is not None or ids is not None or slopes is not None):
            raise ValueError(
                f"The queries are the last positions of the keys, so {q.shape[1]} queries on {k.shape[1]} keys "
                "cannot have causal, window, segment_ids or alibi_slopes."
            )
        if ids is not None and np.shape(ids) != k.shape[:2]:
            raise ValueError(f"segment_ids needs one id for each key, shaped {k.shape[:2]}, not {np.shape(ids)}.")
        if ids is not None and not jnp.issubdtype(getattr(ids, "dtype", object), jnp.integer):
            raise ValueError(
                f"segment_ids must be an integer array, not {getattr(ids, 'dtype', type(ids).__name__)}. "
                "For a padding mask, pass jnp.where(is_token, 0, -1)."
            )
        if slopes is not None and np.shape(slopes) != (q.shape[2],):
            raise ValueError(
                f"alibi_slopes needs one slope for each of {q.shape[2]} heads, not shape {np.shape(slopes)}."
            )
        if np.shape(self.scale) != ():
            raise ValueError(f"scale must be one number, not shape {np.shape(self.scale)}.")

    def refusals(self) -> dict[str, str | None]:
        """Why each backend cannot serve the call, or None; fastest first."""
        return {
            "hopper": self._hopper_refusal(),
            "cudnn": self._cudnn_refusal(),
            "tpu": self._tpu_refusal(),
            "xla": None,
        }

    def _format_refusal(self, widest: int) -> str | None:
        if self.q.dtype not in _HALF:
            return f"it needs bfloat16 or float16, not {self.q.dtype}"
        if self.q.shape[3] % 8 or self.q.shape[3] > widest:
            return f"it needs a head width that is a multiple of 8, up to {widest}, not {self.q.shape[3]}"
        return None

    def _hopper_refusal(self) -> str | None:
        return backends.hopper_refusal() or self._format_refusal(256)

    def _cudnn_refusal(self) -> str | None:
        capability = backends.cuda_capability()
        if capability < 8:
            return "it needs an NVIDIA GPU of compute capability 8.0 or later"
        if (
            self.segment_ids is not None
            or self.alibi_slopes is not None
            or (self.window is not None and not self.causal)
        ):
            return "it has no segment_ids, no alibi_slopes, and a window only with causal"
        if self.causal and self.q.shape[1] != self.k.shape[1]:
            return "its causal mask aligns the first query with the first key, so the lengths must be equal"
        if self.q.shape[1] % 2 or self.k.shape[1] % 2:
            return "its backward pass needs even lengths"
        if self.deterministic:
            return "its backward pass is not deterministic"
        return self._format_refusal(256 if capability == 9 else 128)

    def _tpu_refusal(self) -> str | None:
        if backends.target() != "tpu":
            return "it needs a TPU"
        if self.q.dtype != jnp.bfloat16 or self.q.shape[3] > 1024:
            return f"it needs bfloat16 and a head width up to 1024, not {self.q.dtype} and {self.q.shape[3]}"
        return None
