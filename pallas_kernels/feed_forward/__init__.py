"""A feed-forward network whose activation never passes through memory on its own."""
