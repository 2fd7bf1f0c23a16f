"""Linear maps of one input, with their biases and a residual added before the result is stored."""
