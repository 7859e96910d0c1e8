"""The tensors in a checkpoint file, read without running anything from it."""

import io
import pickle
import pickletools
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from srdeploy.errors import SrdeployError
from srdeploy.files import require_file
from srdeploy.models.weights_file import WeightsInfo, read_weights

Tensors = dict[str, Tensor]
CONTAINERS = ("params_ema", "params", "state_dict", "model_state_dict", "model", "network", "net")
PREFIXES = ("module.", "_orig_mod.")
LEGACY_PICKLES = 4
"""The format before PyTorch 1.6 has three pickles of header, then the one that matters."""
MAX_DEPTH = 64


def read_checkpoint(path: Path) -> tuple[Tensors, WeightsInfo | None]:
    """FP32 tensors under their plain names, and the file's description if srdeploy wrote it."""
    require_file(path, "a checkpoint")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    tensors, info = read_weights(path) if is_safetensors else (_find_tensors(_unpickle(path)), None)
    if not tensors:
        raise SrdeployError(
            f"{path} holds no weights at its top level or under {', '.join(CONTAINERS)}. Save them "
            "with torch.save(model.state_dict(), ...)."
        )
    while prefix := next((p for p in PREFIXES if all(k.startswith(p) for k in tensors)), None):
        tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise SrdeployError(f"{key} in {path} is not finite. Use an earlier checkpoint.")
    return {k: t.detach().float() if t.is_floating_point() else t for k, t in tensors.items()}, info


def load_exactly(
    module: nn.Module, tensors: Tensors, path: Path, names: Mapping[str, str] | None = None
) -> None:
    """Load every tensor or none. `names` gives the file's name for each of the module's."""
    own = module.state_dict()
    names = names or {key: key for key in own}
    advice = "Check that the file, the model and --scale belong together."
    for key, name in names.items():
        if name not in tensors:
            raise SrdeployError(f"{path} lacks the tensor {name}. {advice}")
        if tensors[name].shape != own[key].shape:
            found, needed = tuple(tensors[name].shape), tuple(own[key].shape)
            raise SrdeployError(f"{name} in {path} is {found}, but {needed} is needed. {advice}")
    if extra := sorted(tensors.keys() - set(names.values())):
        raise SrdeployError(f"{path} has a tensor {extra[0]} that the model lacks. {advice}")
    module.load_state_dict({key: tensors[name] for key, name in names.items()})


class _Inert:
    """Stands in for every class and function that a file names. It only holds their data."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def _unpickle(path: Path) -> Any:
    """PyTorch's weights-only loader, with whatever it does not know made inert."""
    try:
        source: Path | io.BytesIO = path
        if zipfile.is_zipfile(path):
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        else:
            source, unknown = _legacy(path)
        stand_ins: list[Any] = [(_Inert, name) for name in unknown]
        stand_ins.append((lambda *_: _Inert, "srdeploy.inert_class"))
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SrdeployError(
            f"{path} cannot be read without running code from it. If you trust it, load it in "
            "its own project and save torch.save(model.state_dict(), 'weights.pth')."
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise SrdeployError(
            f"{path} is truncated or is not a PyTorch or safetensors checkpoint. Copy it again, "
            "or save a state dict."
        ) from error


def _legacy(path: Path) -> tuple[io.BytesIO, list[str]]:
    """The file in the subset of pickle that the weights-only loader knows, and its globals."""
    data, edits, names = path.read_bytes(), [], []
    stream = io.BytesIO(data)
    for _ in range(LEGACY_PICKLES):
        ops = [
            (op.name, arg, at or 0)
            for op, arg, at in pickletools.genops(stream)
            if "PUT" not in op.name
        ]
        for i, (op, argument, at) in enumerate(ops):
            if op == "GLOBAL":
                names.append(str(argument).replace(" ", "."))
            elif op == "BINSTRING":  # Python 2's long strings.
                edits.append((at, 1, pickle.BINUNICODE))
            elif op == "BINPERSID" and i >= 6 and ops[i - 6][0] == "MARK":
                # ("module", class, file, source) stands for a class. Make it a call that gives one.
                edits += [(ops[i - 6][2], 0, b"csrdeploy\ninert_class\n"), (at, 1, pickle.REDUCE)]
    pieces, done = [], 0
    for at, length, new in sorted(edits):
        pieces += [data[done:at], new]
        done = at + length
    names += [name.replace("__builtin__", "builtins") for name in names]
    return io.BytesIO(b"".join([*pieces, data[done:]])), names


def _find_tensors(saved: Any, depth: int = 0) -> Tensors:
    if depth > MAX_DEPTH:
        return {}
    if isinstance(saved, _Inert) and isinstance(saved.state, dict):
        parts = [saved.state.get(part) or {} for part in ("_parameters", "_buffers", "_modules")]
        found = {k: v for part in parts[:2] for k, v in part.items() if isinstance(v, Tensor)}
        for name, child in parts[2].items():
            found |= {f"{name}.{k}": v for k, v in _find_tensors(child, depth + 1).items()}
        return found
    if not isinstance(saved, dict):
        return {}
    for key in CONTAINERS:
        if found := _find_tensors(saved.get(key), depth + 1):
            return found
    return {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
