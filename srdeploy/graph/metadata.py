"""ONNX files, and the description that an export carries inside it."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from srdeploy import stored
from srdeploy.errors import SrdeployError
from srdeploy.files import atomic, require_file
from srdeploy.spec import ModelSpec, Precision, Source

FORMAT_VERSION = 1
KEY = "srdeploy"


@dataclass(frozen=True)
class Description:
    spec: ModelSpec
    source: Source
    precision: Precision = Precision.FP32


def read_graph(path: Path) -> ir.Model:
    require_file(path, "an ONNX file")
    try:
        proto = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise SrdeployError(
            f"{path} is truncated or is not an ONNX file ({error}). Export or copy it again."
        ) from error
    if not proto.graph.node or not proto.opset_import:
        raise SrdeployError(
            f"{path} has no {'opset' if proto.graph.node else 'graph'}: it is truncated or older "
            "than ONNX 1.0. Export it again with a current exporter."
        )
    return ir.from_proto(proto)


def read_description(model: ir.Model, path: Path) -> Description | None:
    """None for a file that another tool wrote."""
    if KEY not in model.metadata_props:
        return None
    name = f"The description in {path}"
    return stored.loads(
        model.metadata_props[KEY], Description, FORMAT_VERSION, name, "Export the model again."
    )


def write_graph(model: ir.Model, description: Description, path: Path) -> None:
    model.metadata_props[KEY] = stored.dumps(description, FORMAT_VERSION)
    with atomic(path) as draft:
        ir.save(model, draft, format="protobuf")
