"""Reading picture files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from srdeploy.errors import SrdeployError
from srdeploy.spec import Array

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"}


def list_pictures(folder: Path) -> list[Path]:
    """The pictures under `folder`, sorted, without hidden and stray files."""
    if not folder.is_dir():
        raise SrdeployError(f"{folder} is not a folder. Give a folder of pictures.")
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise SrdeployError(
            f"{folder} holds no pictures. Give a folder with PNG, JPEG, WebP, TIFF or BMP files."
        )
    return found


def read_pixels(path: Path) -> Array:
    """A picture's colours, upright, as HWC integers with one (grey) or three (RGB) channels."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            return np.atleast_3d(np.asarray(image if image.mode == "L" else image.convert("RGB")))
    except OSError as error:
        raise SrdeployError(f"{path} is not a readable picture ({error}). Remove it.") from error
