"""The user's cache of tiny models and old releases."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """The folder `name` in the cache, made by `fill` if it is missing.

    It appears whole or not at all, so an interrupted or concurrent `fill` leaves nothing broken.
    """
    folder = Path(os.environ.get("NBKIT_CACHE") or platformdirs.user_cache_dir("nbkit")).expanduser().absolute() / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                fill(draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder
