"""The folder for what nnjax can make again: downloads, tokens and compiled programs."""

import os
from contextlib import suppress
from pathlib import Path


def cache_location() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnjax"


def cache_folder() -> Path:
    with suppress(PermissionError):
        (folder := cache_location()).mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"The cache {folder} cannot be written. Point XDG_CACHE_HOME at another folder.")
    return folder
