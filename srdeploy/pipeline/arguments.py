"""The Python API takes strings where the command line does."""

from enum import StrEnum
from os import PathLike
from pathlib import Path
from typing import TypeVar

from srdeploy.errors import SrdeployError
from srdeploy.spec import Size

E = TypeVar("E", bound=StrEnum)
PathName = str | PathLike[str]
SizeName = Size | str | tuple[int, int]
"""`Size(240, 135)`, `"240x135"` or `(240, 135)`: always width first."""


def choice(kind: type[E], value: str) -> E:
    try:
        return kind(str(value).lower())
    except ValueError:
        raise SrdeployError(
            f"'{value}' is no {kind.__name__.lower()}. Choose from: {', '.join(kind)}."
        ) from None


def optional_size(value: SizeName | None) -> Size | None:
    if value is None:
        return None
    return Size.parse("x".join(map(str, value)) if isinstance(value, tuple) else str(value))


def optional_path(value: PathName | None) -> Path | None:
    return None if value is None else Path(value)
