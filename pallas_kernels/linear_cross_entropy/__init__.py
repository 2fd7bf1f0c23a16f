"""A linear head and its cross-entropy together, a chunk of rows at a time."""
