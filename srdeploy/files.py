"""Writing files without ever losing one."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from srdeploy.errors import SrdeployError


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """A temporary folder beside `output`, from which finished files are moved in one step."""
    if output.is_dir():
        raise SrdeployError(f"{output} is a folder, but the output must be a file. Name one.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".srdeploy-", dir=output.parent)
    except OSError as error:
        raise SrdeployError(
            f"Cannot write to {output.parent}: {error.strerror}. Choose a writable folder."
        ) from error
    with folder as name:
        yield Path(name)


@contextmanager
def atomic(output: Path) -> Iterator[Path]:
    """A path to write to, which becomes `output` only if the block succeeds."""
    with staging_folder(output) as folder:
        draft = folder / output.name
        yield draft
        os.replace(draft, output)


@contextmanager
def atomic_folder(output: Path, replaceable: Collection[str]) -> Iterator[Path]:
    """A folder to fill, which then becomes `output`. That may hold only `replaceable` files."""
    if output.is_file() or Path.cwd().is_relative_to(output.resolve()):
        raise SrdeployError(f"{output} is a file or the current folder. Name a new folder.")
    for path in output.rglob("*"):
        if not path.is_dir() and path.relative_to(output).as_posix() not in replaceable:
            raise SrdeployError(
                f"{output} holds {path.name}, which would be lost. Name a new folder."
            )
    with staging_folder(output.resolve().with_name(f"{output.resolve().name}.new")) as staging:
        (draft := staging / "new").mkdir()
        yield draft
        if output.exists():
            output.resolve().rename(staging / "old")
        draft.rename(output.resolve())


def require_file(path: Path, what: str) -> None:
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise SrdeployError(f"{path} {found}, but {what} is needed. Check the path.")


def refuse_overwrite(output: Path, *inputs: Path | None) -> None:
    """Stop if `output` is one of `inputs`, under whatever name or link."""
    for source in inputs:
        if source is not None and output.exists() and source.exists() and output.samefile(source):
            raise SrdeployError(
                f"The output {output} would overwrite the input {source}. Choose another name."
            )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where downloads and results that can be made again are kept."""
    if chosen := os.environ.get("SRDEPLOY_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path  # The GPU check runs without it.

    return user_cache_path("srdeploy")
