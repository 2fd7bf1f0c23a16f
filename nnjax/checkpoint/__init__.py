"""A run's folder, in the format that docs/runs.md states."""

from nnjax.checkpoint.run import Preprocessor, Run, describe
from nnjax.checkpoint.steps import Checkpoints

__all__ = ["Checkpoints", "Preprocessor", "Run", "describe"]
