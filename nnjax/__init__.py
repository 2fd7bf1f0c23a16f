"""nnjax: layers as pytrees, a Pallas attention kernel, optimizers for optax, and models in Flax."""
