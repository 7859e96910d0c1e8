"""An engine against its reference, and the gate that decides whether it is good."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from srdeploy.engines.base import Engine
from srdeploy.errors import SrdeployError
from srdeploy.evaluate.metrics import PROTOCOL, Score, mean_score, psnr, score
from srdeploy.evaluate.pairs import Pair
from srdeploy.media.color import to_planes
from srdeploy.media.frames import frame_planes, to_frame
from srdeploy.media.patterns import patterns
from srdeploy.media.resize import crop_to_multiple, enlarge
from srdeploy.spec import DEFAULT_MAX_DROP_DB, Array, Color, Floats, Io, ModelSpec
from srdeploy.upscale.stitch import run_frame


@dataclass(frozen=True)
class Budget:
    """One figure sets every limit, so that a looser drop loosens the others in proportion."""

    max_drop_db: float = DEFAULT_MAX_DROP_DB

    def __post_init__(self) -> None:
        if not 0 <= self.max_drop_db < math.inf:
            raise SrdeployError(f"--max-drop is {self.max_drop_db}, but it must be 0 or more dB.")

    @property
    def _error_factor(self) -> float:
        return math.sqrt(max(self.max_drop_db / DEFAULT_MAX_DROP_DB, 0.25))

    @property
    def min_agreement_db(self) -> float:
        """A perceptual network can change visibly without losing PSNR, so this is gated too."""
        return 40 - 20 * math.log10(self._error_factor)

    @property
    def max_bias_levels(self) -> float:
        return 0.5 * self._error_factor


PATTERN_ALLOWANCE = 3.0
"""Rounding errors do not average out over a flat pattern, so it may have this much more."""


@dataclass(frozen=True)
class Difference:
    """Between the engine and its reference. A level is 1/255."""

    agreement_db: float
    worst_error_levels: float
    bias_levels: tuple[float, ...]
    non_finite: int


@dataclass(frozen=True)
class ImageResult:
    name: str
    bicubic: Score
    reference: Score
    engine: Score
    drop_db: float
    difference: Difference


@dataclass(frozen=True)
class Validation:
    passed: bool
    failures: list[str]
    max_drop_db: float
    drop_db: float
    agreement_db: float
    """PSNR of the engine's output against the reference's."""
    bias_levels: tuple[float, ...]
    non_finite: int
    worst_image: str
    bicubic_score: Score
    reference_score: Score
    engine_score: Score
    reference: str
    pictures: str
    simulated: bool
    images: list[ImageResult]
    patterns: dict[str, Difference]
    protocol: str = PROTOCOL


@dataclass(frozen=True)
class Case:
    """One input with what the reference makes of it. Test patterns have no ground truth."""

    name: str
    frame: Array
    expected: Floats
    pair: Pair | None


def cases(reference: Engine, pairs: Iterable[Pair]) -> Iterator[Case]:
    """For `pairs`, then for the test patterns."""

    def case(name: str, low: Array, pair: Pair | None) -> Case:
        frame = to_frame(low, reference.spec)
        return Case(name, frame, output_planes(reference, frame), pair)

    for pair in (fitted(pair, reference.spec) for pair in pairs):
        yield case(pair.name, pair.low, pair)
    for name, pixels in patterns().items():
        yield case(name, pixels, None)


def fitted(pair: Pair, spec: ModelSpec) -> Pair:
    """NV12 frames have even sizes."""
    low = crop_to_multiple(pair.low, 2 if spec.io is Io.NV12 else 1)
    return Pair(pair.name, low, pair.high[: len(low) * spec.scale, : low.shape[1] * spec.scale])


def output_planes(engine: Engine, frame: Array) -> Floats:
    return frame_planes(run_frame(engine, frame), engine.spec)


def score_pair(output: Floats, pair: Pair, scale: int, with_ssim: bool = True) -> Score:
    truth = to_planes(pair.high, Color.RGB)
    return score(output, truth, scale, pair.high.shape[2] == 1, with_ssim)


def bicubic_planes(pair: Pair, scale: int) -> Floats:
    low = to_planes(pair.low, Color.RGB).transpose(1, 2, 0)
    return enlarge(low, scale).transpose(2, 0, 1)


def compare(
    engine: Engine,
    expected: Iterable[Case],
    budget: Budget,
    *,
    reference: str,
    pictures: str,
    simulated: bool = False,
    with_ssim: bool = True,
) -> Validation:
    """`reference` and `pictures` name what `expected` was made from."""
    spec, images, patterned = engine.spec, [], {}
    for one in expected:
        output = output_planes(engine, one.frame)
        difference = _difference(output, one.expected, spec)
        if one.pair is None:
            patterned[one.name] = difference
            continue
        bicubic, theirs, ours = (
            score_pair(planes, one.pair, spec.scale, with_ssim)
            for planes in (bicubic_planes(one.pair, spec.scale), one.expected, output)
        )
        images.append(
            ImageResult(one.name, bicubic, theirs, ours, theirs.psnr_db - ours.psnr_db, difference)
        )

    drop = fmean(image.drop_db for image in images)
    overall = Difference(
        fmean(image.difference.agreement_db for image in images),
        max(image.difference.worst_error_levels for image in images),
        tuple(np.mean([image.difference.bias_levels for image in images], axis=0).tolist()),
        sum(image.difference.non_finite for image in images),
    )
    failures = _failures(overall, budget, 1.0, "")
    if round(drop, 4) > budget.max_drop_db:
        failures.insert(0, f"it loses {drop:.4f} dB, and the budget is {budget.max_drop_db:g}")
    for name, difference in patterned.items():
        failures += _failures(difference, budget, PATTERN_ALLOWANCE, f"on {name} ")
    return Validation(
        passed=not failures,
        failures=failures,
        max_drop_db=budget.max_drop_db,
        drop_db=drop,
        agreement_db=overall.agreement_db,
        bias_levels=overall.bias_levels,
        non_finite=overall.non_finite + sum(d.non_finite for d in patterned.values()),
        worst_image=max(
            images, key=lambda i: (round(i.drop_db, 4), -i.difference.agreement_db)
        ).name,
        bicubic_score=mean_score([image.bicubic for image in images]),
        reference_score=mean_score([image.reference for image in images]),
        engine_score=mean_score([image.engine for image in images]),
        reference=reference,
        pictures=pictures,
        simulated=simulated,
        images=images,
        patterns=patterned,
    )


def _difference(output: Floats, expected: Floats, spec: ModelSpec) -> Difference:
    non_finite = int(np.count_nonzero(~np.isfinite(output)))
    output, expected = (np.nan_to_num(x, posinf=0, neginf=0) for x in (output, expected))
    if spec.trained:
        output, expected = output.clip(0, 1), expected.clip(0, 1)
    else:  # Clamping could hide all of an untrained network's output.
        peak = max(1.0, float(np.abs(expected).max()))
        output, expected = output / peak, expected / peak
    error = (output - expected) * 255
    bias = tuple(error.mean((1, 2), dtype=np.float64).tolist())
    return Difference(psnr(output, expected), float(np.abs(error).max()), bias, non_finite)


def _failures(found: Difference, budget: Budget, allowance: float, where: str) -> list[str]:
    least_db = budget.min_agreement_db - 10 * math.log10(allowance)
    bias, most = max(found.bias_levels, key=abs), budget.max_bias_levels * allowance
    failures = []
    if found.non_finite:
        failures.append(f"{where}{found.non_finite} values are not finite")
    if found.agreement_db < least_db:
        failures.append(
            f"{where}it agrees with the reference to {found.agreement_db:.1f} dB, and "
            f"{least_db:.1f} is needed"
        )
    if abs(bias) > most:
        failures.append(f"{where}a channel is off by {bias:+.2f} levels, and {most:.2f} is allowed")
    return failures
