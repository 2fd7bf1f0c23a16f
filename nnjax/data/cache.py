"""The folder for what nnjax can make again: downloads, tokens and compiled programs."""

import os
from pathlib import Path


def cache_location() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnjax"


def cache_folder() -> Path:
    cache_location().mkdir(parents=True, exist_ok=True)
    return cache_location()
