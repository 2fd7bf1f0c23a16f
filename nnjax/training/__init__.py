"""The training loop, for any NNX model, optax optimizer and source of batches."""

from nnjax.training.loop import Metrics, fit
from nnjax.training.objectives import Objective, classification, next_token

__all__ = ["Metrics", "Objective", "classification", "fit", "next_token"]
