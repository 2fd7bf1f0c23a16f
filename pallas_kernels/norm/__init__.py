"""Layer and RMS normalisation, with the gradient of the residual stream added in the same pass."""
