"""What training minimises, and what evaluation reports."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnjax.data.batches import IGNORED
from nnjax.layers.pytree import stock
from nnjax.losses import Total, cross_entropy_total, linear_cross_entropy_total
from nnjax.models.gpt import GPT

Objective = Callable[[Any, Any, jax.Array | None], dict[str, Total]]
"""From a model, a batch and a key to "loss" and any other measures. In evaluation the key is None."""


def next_token(label_smoothing: float = 0.0) -> Objective:
    """A language model's cross-entropy on (tokens, targets) or (tokens, targets, segment ids).

    Targets are smoothed in training only.
    """

    def objective(model: Any, batch: Any, key: jax.Array | None) -> dict[str, Total]:
        tokens, targets, *packing = batch
        options = {"key": key} | ({"segment_ids": packing[0]} if packing else {})
        smoothing = 0.0 if key is None else label_smoothing
        if type(model).__call__ is not GPT.__call__:  # A model of the caller's own may do anything to its logits.
            return {"loss": cross_entropy_total(model(tokens, **options), targets, IGNORED, smoothing)}
        hidden, head = model.hidden_states(tokens, **options), model.output_layer()
        if not stock(head):  # So may a head.
            return {"loss": cross_entropy_total(head(hidden), targets, IGNORED, smoothing)}
        return {
            "loss": linear_cross_entropy_total(
                hidden, head.kernel, targets, IGNORED, smoothing, bias=head.bias, fp8=model.config.fp8
            )
        }

    return objective


def classification(
    normalize: Callable[[jax.Array], jax.Array] = jnp.asarray, label_smoothing: float = 0.0
) -> Objective:
    """Cross-entropy and accuracy on a batch of (images, labels). Labels are smoothed in training only."""

    def objective(model: Any, batch: Any, key: jax.Array | None) -> dict[str, Total]:
        images, labels = batch
        logits = model(normalize(images), key=key)
        loss = cross_entropy_total(logits, labels, IGNORED, 0.0 if key is None else label_smoothing)
        if jnp.shape(labels) == logits.shape:  # A distribution, whose likeliest class counts.
            labels = jnp.where(labels.any(-1), labels.argmax(-1), IGNORED)
        return {"loss": loss, "accuracy": Total((logits.argmax(-1) == labels).sum(), loss.count)}

    return objective
