"""Fits the built-in device profiles to benchmarks/timings, and scores them on left-out shapes.

python -m benchmarks.fit_profiles [--write]
"""

import argparse
import json
import lzma
import math
import sys
from collections.abc import Sequence

import numpy as np
from attrs import asdict, frozen

from benchmarks.adreno_timings import TIMINGS, Logged, logged_layers
from clmlc.backends.cost.calibration_file import parse_calibration
from clmlc.backends.cost.fitting import Score, Timed, Timings, fit, left_out_estimates
from clmlc.backends.cost.model import risks_a_spill
from clmlc.calibration.survey import timings_of
from clmlc.device_profile import FITTED_FILE, Hardware, Rates
from clmlc.target import DeviceFacts, Target, parse_target

_FOLDS = 6
_MOST_LOSS, _LARGEST_FACTOR, _LEAST_SHARE = 1.15, 1.5, 0.8

# Where each fit starts: from published peaks and clocks, and else from a guess.
_ADRENO_660 = Rates(
    launch=15, group=0.01, multiply_add=5e-4, half_multiply_add=3e-4, operation=3e-4,
    half_read=2e-4, texture_read=1.3e-3, texture_byte=3.5e-4, texture_line=2e-4,
    buffer_read=2.5e-3, buffer_byte=6.5e-4, buffer_line=4e-4, written_line=3e-4,
    local_access=8e-3, cache_byte=1e-5, memory_byte=3e-5, reread_byte=3e-6, wait=0.3,
    read_wait=0.02, miss_wait=0.02, barrier=0.1, lone_wave=2, roomy_registers=24, crowding=0.05,
    winograd_2=1.3, winograd_4=1.3, overlap=2,
)  # fmt: skip
_NVIDIA = Rates(
    launch=7.5, group=0.05, multiply_add=1.5e-4, half_multiply_add=1.5e-4, operation=1.5e-4,
    half_read=1e-3, texture_read=4e-3, texture_byte=2e-5, texture_line=1e-4, buffer_read=2e-4,
    buffer_byte=3e-5, buffer_line=1.2e-3, written_line=2e-3, local_access=1.5e-3, cache_byte=5e-6,
    memory_byte=3.3e-7, reread_byte=3e-8, wait=0.1, read_wait=0.02, miss_wait=0.08, barrier=0.03,
    lone_wave=1.5, roomy_registers=32, crowding=0.02, winograd_2=1, winograd_4=1, overlap=1,
)  # fmt: skip
_CPU = Rates(
    launch=6, group=0.2, multiply_add=1.5e-3, half_multiply_add=1.5e-3, operation=5e-3,
    half_read=5e-3, texture_read=0.3, texture_byte=1e-3, texture_line=1e-3, buffer_read=5e-3,
    buffer_byte=3e-4, buffer_line=1e-4, written_line=1e-3, local_access=0.03, cache_byte=2e-5,
    memory_byte=2e-5, reread_byte=1e-5, wait=0.01, read_wait=1e-3, miss_wait=1e-3, barrier=0.1,
    lone_wave=0.1, roomy_registers=20, crowding=0.03, winograd_2=1, winograd_4=1, overlap=0.5,
)  # fmt: skip


def at_full_clock(timings: Timings) -> np.ndarray:
    """The 740 ran three times slower for long stretches. A trial's neighbours in the log tell."""
    slowness = np.log(timings.microseconds / timings.estimates(_ADRENO_660))
    kept = np.ones(len(slowness), bool)
    for layer in np.unique(timings.layer):
        if len(trials := np.flatnonzero(timings.layer == layer)) > 20:
            padded = np.pad(slowness[trials], 2, "reflect")
            around = np.median([padded[n:][: len(trials)] for n in (0, 1, 3, 4)], axis=0)
            kept[trials] = around < np.quantile(around, 0.1) + math.log(2)
    return kept


def distance_from_first_fit(layer: Logged, target: Target) -> np.ndarray:
    """How far each trial is from what the first tile that fills the device would be, unsplit."""
    fill, slices = target.compute_units * target.wave_size * 12, -(-layer.cout // 4)
    texels = layer.n * layer.oh * layer.ow * slices
    if layer.algorithm == "depthwise":
        pixels = min(texels // fill, 4 if layer.stride == 1 else 2)
        wanted = (4 if pixels >= 4 else 2 if pixels >= 2 else 1, 1, 128, 1)
    else:
        tiles = ((4, 2), (2, 2), (2, 1), (1, 1))
        tile = next((t for t in tiles if texels / math.prod(t) >= fill / 2), tiles[-1])
        rows = 32 if layer.algorithm == "direct" else 4
        row_tiles = math.ceil(layer.n * layer.oh * layer.ow / tile[0])
        while rows > 4 and -row_tiles % rows > row_tiles / 6:
            rows //= 2
        wanted = (*tile, rows, min(128 // rows, slices))
    k = layer.knobs
    own = (k["tile_x"] * k["tile_y"], k["tile_c"], k["group_x"] * k["group_y"], k["group_c"])
    distances = [np.abs(np.log2(side / goal)) for side, goal in zip(own, wanted, strict=True)]
    return 1 + np.round(4 * sum(distances[:2]) + sum(distances[2:]), 6)


def is_beyond_defaults(batch: Timed, hardware: Hardware) -> np.ndarray:
    """The compiler picks no such config, whatever its estimate."""
    beyond = np.zeros(len(batch.microseconds), bool)
    for needs in batch.launches:
        beyond |= risks_a_spill(needs, hardware) | (math.prod(needs.group) > hardware.largest_group)
    return beyond


@frozen
class Fitted:
    rates: Rates
    score: Score
    picks: dict[str, float]
    """The median loss of each way to pick. The goal is for the first."""

    @property
    def share_within(self) -> float:
        return float(np.mean(self.score.errors <= _LARGEST_FACTOR))

    @property
    def meets_goals(self) -> bool:
        return (
            self.share_within >= _LEAST_SHARE and next(iter(self.picks.values()), 1) <= _MOST_LOSS
        )


def fit_adreno(model: str, layers: Sequence[Logged], start: Rates) -> Fitted:
    target = parse_target(f"opencl -device=adreno -model={model}")
    own = [layer for layer in layers if layer.adreno == model]
    batches = [layer.timed() for layer in own]
    timings = Timings.of(batches, target)

    def fitted(seen: Timings) -> Rates:
        return fit(seen.only(at_full_clock(seen)), start)

    estimates, kept = left_out_estimates(timings, fitted, _FOLDS), at_full_clock(timings)
    beyond = np.concatenate([is_beyond_defaults(b, target.profile.hardware) for b in batches])
    orders = {
        "model": np.where(beyond, estimates * 1e9, estimates),
        "model without the defaults' limits": estimates,
        "first fit": np.concatenate([distance_from_first_fit(layer, target) for layer in own]),
    }
    picks = {
        f"{name}, {trials}": float(np.median(losses))
        for trials, among in (("at full clock", kept), ("all trials", np.ones_like(kept)))
        for name, order in orders.items()
        if len(losses := Score.of(timings.only(among), order[among]).picks)
    }
    return Fitted(fitted(timings), Score.of(timings, estimates), picks)


def fit_calibrated(kind: str, start: Rates) -> Fitted:
    found = parse_calibration(lzma.decompress((TIMINGS / f"{kind}.json.xz").read_bytes()), kind)
    facts = DeviceFacts(
        found.device, found.driver, kind, None, found.compute_units, 256, 32768, 16384
    )
    timings = timings_of(found.trials, parse_target("opencl", facts))
    score = Score.of(timings, left_out_estimates(timings, lambda seen: fit(seen, start), _FOLDS))
    return Fitted(fit(timings, start), score, {"model": float(np.median(score.picks))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help=f"replace {FITTED_FILE.name}")
    writes, layers, start = parser.parse_args().write, logged_layers(), _ADRENO_660
    fits = {}
    # Each Adreno starts from the one before it, which has more trials.
    for model in ("660", "740", "730"):
        fits[model] = fit_adreno(model, layers, start)
        start = fits[model].rates
    fits |= {"gpu": fit_calibrated("gpu", _NVIDIA), "cpu": fit_calibrated("cpu", _CPU)}
    profiles = {}
    for name, found in fits.items():
        score = found.score
        print(f"{name}: {len(score.errors)} layers, {len(score.picks)} with several trials")
        print(f"  {found.share_within:.0%} within {_LARGEST_FACTOR}, 80% within {score.error}")
        for way, loss in found.picks.items():
            print(f"  picked over best {loss:.2f}: {way}")
        rates = {rate: float(f"{value:.3g}") for rate, value in asdict(found.rates).items()}
        profiles[name] = {"error": score.error, "rates": rates}
    if writes:
        FITTED_FILE.write_text(json.dumps(profiles, indent=1) + "\n")
    # A CPU checks answers, and has no goal for speed.
    if missed := [name for name, found in fits.items() if name != "cpu" and not found.meets_goals]:
        sys.exit(f"These miss a goal: {', '.join(missed)}")


if __name__ == "__main__":
    main()
