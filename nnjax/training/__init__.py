"""The training loop, for any NNX model, optax optimizer and source of batches."""

from nnjax.metrics import Metrics
from nnjax.sharding import Layout
from nnjax.training.loop import fit
from nnjax.training.objectives import Objective, classification, next_token
from nnjax.training.trainer import evaluate

__all__ = ["Layout", "Metrics", "Objective", "classification", "evaluate", "fit", "next_token"]
