"""A linear layer for a few rows, with the norm before it and the activation or the residual after it."""
