"""Which keys each query sees, as a small description. No backend builds the whole matrix from it."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A band around a diagonal of the `rows` × `columns` scores, cut by documents and tilted by ALiBi.

    Rows are queries and columns are keys; `transposed` swaps them for kernels that hold keys and stream queries.
    """

    rows: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    # Row r and column r + offset are the same token.
    offset: int = dataclasses.field(metadata={"static": True})
    # How many columns a row sees before and after its own; None for all of them.
    before: int | None = dataclasses.field(metadata={"static": True})
    after: int | None = dataclasses.field(metadata={"static": True})
    row_ids: jax.Array | None  # [batch, rows]; negative for padding
    column_ids: jax.Array | None  # [batch, columns]
    slopes: jax.Array | None  # [batch, query heads]

    @classmethod
    def describe(
        cls,
        q_length: int,
        k_length: int,
        causal: bool = False,
        window: int | None = None,
        segment_ids: jax.Array | None = None,
        slopes: jax.Array | None = None,
    ) -> Self:
        """The mask of `attention`'s options: the queries are the last positions of the keys."""
        offset = k_length - q_length
        radius = None if window is None or window >= k_length else window - 1
        row_ids = None if segment_ids is None else segment_ids[:, offset:]
        return cls(q_length, k_length, offset, radius, 0 if causal else radius, row_ids, segment_ids, slopes)

    def transposed(self) -> "Mask":
        return Mask(
            self.columns, self.rows, -self.offset, self.after, self.before, self.column_ids, self.row_ids, self.slopes
        )

    def padded(self, block_rows: int, block_columns: int) -> Self:
        """The same mask with its ids extended to whole blocks, and no row of padding equal to a column of it."""
        if self.row_ids is None or self.column_ids is None:
            return self
        return dataclasses.replace(
            self,
            row_ids=pad_to_blocks(jnp.where(self.row_ids < 0, -2, self.row_ids), 1, block_rows, -2),
            column_ids=pad_to_blocks(jnp.maximum(self.column_ids, -1), 1, block_columns, -1),
        )

    def conditions(self, row: Any, column: Any, row_id: Any = None, column_id: Any = None) -> list[jax.Array]:
        """The tests that a row and a column must all pass to see each other. The arguments broadcast."""
        tests = []
        if self.before is not None:
            tests.append(column >= row + (self.offset - self.before))
        if self.after is not None:
            tests.append(column <= row + (self.offset + self.after))
        if row_id is not None:
            tests += [row_id == column_id, row_id >= 0]
        return tests

    def distance(self, row: Any, column: Any) -> jax.Array:
        """How far apart two tokens are, wherever they see each other. ALiBi's bias is `-slope * distance`."""
        behind = row + self.offset - column
        return behind if self.after == 0 else -behind if self.before == 0 else jnp.abs(behind)


def pad_to_blocks(x: jax.Array, axis: int, block: int, value: float = 0) -> jax.Array:
    """Extend `axis` with `value` to a multiple of `block`."""
    widths = [(0, -size % block if index == axis else 0) for index, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value) if x.shape[axis] % block else x
