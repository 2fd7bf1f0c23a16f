"""Text and images, in NumPy alone. A training batch is a pure function of the seed and the step."""
