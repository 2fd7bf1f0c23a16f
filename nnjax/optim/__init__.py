"""Optimizers as optax gradient transformations, and the pieces that they are chained from."""

from nnjax.optim.batching import newton_schulz
from nnjax.optim.factory import OPTIMIZERS, create_optimizer, parameter_groups
from nnjax.optim.moments import scale_by_adam, scale_by_momentum
from nnjax.optim.optimizers import adam, adamw, muon, muon_adamw, sgd, sgd_momentum
from nnjax.optim.orthogonal_momentum import scale_by_muon
from nnjax.optim.roles import FLAX_ATTENTION, decay_mask

__all__ = [
    "FLAX_ATTENTION",
    "OPTIMIZERS",
    "adam",
    "adamw",
    "create_optimizer",
    "decay_mask",
    "muon",
    "muon_adamw",
    "newton_schulz",
    "parameter_groups",
    "scale_by_adam",
    "scale_by_momentum",
    "scale_by_muon",
    "sgd",
    "sgd_momentum",
]
