"""Freely licensed photos that scikit-image installs, for when the user gives none.

All are public domain or CC0; `skimage.data` credits each. They are read from the installed
files, never fetched.
"""

from importlib.resources import files
from pathlib import Path

CALIBRATION = ("astronaut.png", "ihc.png", "hubble_deep_field.jpg", "brick.png", "grass.png")
VALIDATION = ("chelsea.png", "coffee.png", "camera.png", "rocket.jpg")


def photo_paths(names: tuple[str, ...]) -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in names]
