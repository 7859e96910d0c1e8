"""Finding the pictures in a folder, and telling a data set's two resolutions apart."""

import re
from pathlib import Path

from srdeploy.errors import SrdeployError

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"}
LOW_RESOLUTION = re.compile(r"(^|[_\- ])LR(bi)?(x\d+)?($|[_\- ])", re.IGNORECASE)
SCALE_MARK = re.compile(r"(?:^|(?<=LR)|(?<=LRbi)|[_\- ])x(\d+)$", re.IGNORECASE)


def list_pictures(folder: Path) -> list[Path]:
    """The pictures under `folder`, sorted, without hidden and stray files."""
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise SrdeployError(
            f"{folder} {found}, but a folder of pictures is needed. Check the path."
        )
    pictures = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not pictures:
        raise SrdeployError(
            f"{folder} holds no pictures. Give a folder with PNG, JPEG, WebP, TIFF or BMP files."
        )
    return sorted(pictures, key=lambda path: (str(path.with_suffix("")).casefold(), path))


def list_data_set(folder: Path, scale: int) -> tuple[list[Path], list[Path]]:
    """The high-resolution pictures, and those that the set has reduced by `scale`.

    Low-resolution ones are in subfolders such as `LR_bicubic/X4` or `DIV2K_train_LR_bicubic/X4`.
    """
    high, low = [], []
    for path in list_pictures(folder):
        parents = path.relative_to(folder).parts[:-1]
        marks = [int(m[1]) for part in parents if (m := SCALE_MARK.search(part))]
        if not any(LOW_RESOLUTION.search(part) for part in parents):
            high.append(path)
        elif marks[-1:] in ([], [scale]):
            low.append(path)
    return high, low
