"""The backends, and the choice among them. Importing this table imports no runtime."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from srdeploy.engines.base import Backend
from srdeploy.engines.hardware import gpu
from srdeploy.errors import SrdeployError
from srdeploy.spec import Device, Precision

CPU, CUDA = Device.CPU, Device.CUDA


@dataclass(frozen=True)
class Traits:
    """What the rest of srdeploy may know about a backend."""

    suffix: str
    packages: tuple[str, ...]
    """Any one of these import names makes it present."""
    install: str
    devices: tuple[Device, ...]
    int8_devices: tuple[Device, ...]
    builds_without_device: bool = False
    separate_weights: bool = False
    plans_for_largest_size: bool = False
    """It reserves memory for the top of its size range, so that range must be modest."""
    fuses_prelu: bool = True
    needs_int8_outputs: bool = False
    """Its INT8 convolution must also write INT8, or it runs in float."""
    slow_shuffles: bool = False
    runs_strips: bool = True
    """It copes with a graph of many small nodes."""


BACKENDS = {
    "tensorrt": Traits(
        ".plan",
        ("tensorrt", "tensorrt_rtx"),
        'pip install ".[tensorrt]" or ".[rtx]" in srdeploy\'s folder',
        devices=(CUDA,),
        int8_devices=(CUDA,),
        builds_without_device=True,
        plans_for_largest_size=True,
        fuses_prelu=False,
    ),
    "openvino": Traits(
        ".xml",
        ("openvino",),
        "pip install openvino",
        (CPU,),
        (CPU,),
        separate_weights=True,
        slow_shuffles=True,
    ),
    "onnxruntime": Traits(
        ".onnx",
        ("onnxruntime",),
        "pip install onnxruntime",
        (CUDA, CPU),
        (CPU,),
        needs_int8_outputs=True,
    ),
    "torch": Traits(".onnx", ("torch",), "pip install torch", (CUDA, CPU), (), runs_strips=False),
}


@dataclass(frozen=True)
class Target:
    backend: str
    device: Device

    @property
    def traits(self) -> Traits:
        return BACKENDS[self.backend]

    @property
    def module(self) -> Backend:
        return cast(Backend, import_module(f"{__name__}.{self.backend}"))

    @property
    def installed(self) -> bool:
        return any(find_spec(package) for package in self.traits.packages)

    def obstacle(self) -> str | None:
        """Why this machine cannot run it, and what to do."""
        if not self.installed:
            return f"it is not installed; run {self.traits.install}"
        if self.device is CUDA and gpu() is None:
            return "no NVIDIA GPU and driver were found; build with --backend auto or --device cpu"
        return self.module.obstacle(self.device)

    def __str__(self) -> str:
        return f"{self.backend} on {'the GPU' if self.device is CUDA else 'the CPU'}"


AUTO = (
    (Target("tensorrt", CUDA),),
    (Target("onnxruntime", CUDA),),
    (Target("torch", CUDA),),
    (Target("openvino", CPU), Target("onnxruntime", CPU)),
)
"""In order of preference. Within a group the winner depends on the network, so builds time all."""


def choose(backend: str, device: Device | None, precision: Precision) -> list[Target]:
    """The targets to try for a build, the likeliest winner first."""
    backend = backend.lower()
    if backend != "auto" and backend not in BACKENDS:
        raise SrdeployError(
            f"There is no backend called '{backend}'. Choose from: auto, {', '.join(BACKENDS)}."
        )
    groups = (
        AUTO if backend == "auto" else [(Target(backend, d),) for d in BACKENDS[backend].devices]
    )
    refusal = f"{backend} does not run on {device}. Leave out --device."
    for group in groups:
        usable = []
        for target in (target for target in group if device in (None, target.device)):
            if precision is Precision.INT8 and target.device not in target.traits.int8_devices:
                if target.device is CPU or gpu():
                    refusal = f"{target} has no INT8 kernels. Use --fp16, or --backend auto."
            elif (obstacle := target.obstacle()) is None or (
                backend != "auto" and target.installed and _builds_blind(target)
            ):
                usable.append(target)
            else:
                refusal = f"Cannot use {target}: {obstacle}."
        if usable:
            # One INT8 graph serves only the targets that want its Q/DQ nodes in the same places.
            form = usable[0].traits.needs_int8_outputs
            int8 = precision is Precision.INT8
            return [t for t in usable if not int8 or t.traits.needs_int8_outputs == form]
    if device is CUDA and gpu() is None and backend == "auto":
        refusal = "No NVIDIA GPU and driver were found. Leave out --device, or use --device cpu."
    raise SrdeployError(refusal)


def _builds_blind(target: Target) -> bool:
    return target.traits.builds_without_device and gpu() is None
