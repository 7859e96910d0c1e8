"""Calibrations kept between builds, under a hash of everything that decides them."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from srdeploy import __version__
from srdeploy.calibration.int8 import calibrate
from srdeploy.calibration.qdq import Calibration, Site
from srdeploy.calibration.rounding import QuantizedLayer
from srdeploy.calibration.samples import Samples
from srdeploy.errors import SrdeployError
from srdeploy.files import atomic, cache_folder
from srdeploy.progress import log

FORMAT_VERSION = 1
KEPT = 16
PARTS = ("weight", "weight_scale", "bias")


def cached_calibration(
    model: ir.Model, samples: Samples, bits: int, int8_outputs: bool
) -> Calibration:
    """The graph's weights are part of the key, so another network's entry is never found."""
    key = hashlib.sha256(f"{FORMAT_VERSION} {__version__} {bits} {int8_outputs}".encode())
    key.update(ir.to_proto(model.graph).SerializeToString())
    for crop in samples.crops:
        key.update(repr(crop.shape).encode() + crop.tobytes())
    path = cache_folder() / "calibration" / f"{key.hexdigest()}.safetensors"
    if path.is_file():
        try:
            calibration = _read(path)
            log.info("Reusing the calibration made earlier for these weights and crops.")
            return calibration
        except (SafetensorError, DecodeError, KeyError, ValueError):
            log.info("The stored calibration is damaged, so it is made again.")
    calibration = calibrate(model, samples, bits, int8_outputs)
    try:
        _write(path, calibration)
    except SrdeployError as error:
        log.info("The calibration is not kept. %s", error)
    for old in sorted(path.parent.glob("*.safetensors"), key=lambda p: p.stat().st_mtime)[:-KEPT]:
        old.unlink(missing_ok=True)
    return calibration


def _write(path: Path, calibration: Calibration) -> None:
    sites = {name: asdict(site) for name, site in calibration.sites.items()}
    table = {"format_version": FORMAT_VERSION, "scales": calibration.scales, "sites": sites}
    table |= {"macs": calibration.macs, "layers": list(calibration.layers)}
    table |= {"output_scales": calibration.output_scales}
    blobs = {
        "table": json.dumps(table).encode(),
        "graph": ir.to_proto(calibration.model).SerializeToString(),
    }
    arrays = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
    for name, layer in calibration.layers.items():
        arrays |= {f"{name}/{part}": np.ascontiguousarray(getattr(layer, part)) for part in PARTS}
    with atomic(path) as draft:
        save_file(arrays, draft)


def _read(path: Path) -> Calibration:
    arrays = load_file(path)
    table = json.loads(arrays["table"].tobytes())
    return Calibration(
        ir.from_proto(onnx.load_from_string(arrays["graph"].tobytes())),
        table["scales"],
        {n: QuantizedLayer(*(arrays[f"{n}/{part}"] for part in PARTS)) for n in table["layers"]},
        {name: Site(**site) for name, site in table["sites"].items()},
        table["macs"],
        table["output_scales"],
    )
