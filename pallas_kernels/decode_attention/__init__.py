"""The attention of one new token in each row to a cache of keys and values."""
