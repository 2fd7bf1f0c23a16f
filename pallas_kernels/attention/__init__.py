"""Attention as a fold over blocks of keys. `api` checks a call and hands it to one backend."""
