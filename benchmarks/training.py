"""Time a training pass beside plain PyTorch's: python -m benchmarks.training"""

import argparse
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.networks import markdown
from srdeploy.backends.hardware import cpu
from srdeploy.models import architecture, create
from srdeploy.quality.timing import take_turns
from srdeploy.training.cpu import fast_layers
from srdeploy.training.recipe import Recipe

SCALE, SECONDS = 4, 2
NETWORKS = ["mcisir", "fsrcnn", "srcnn", "scn", "fglrl", "sicnn", "dbcn", "lapsrn"]


def both_ways(network, low, layers) -> None:
    with layers():
        outputs = network.training_outputs(low)
    outputs[-1].square().mean().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    rows = [["Network", "PyTorch (ms)", "srdeploy (ms)", "Speed-up"]]
    for name in parser.parse_args().networks:
        network = create(name, SCALE).to(memory_format=torch.channels_last)
        low = torch.rand(Recipe.batch, architecture(name).color.channels, *[Recipe.patch] * 2)
        calls = {
            each: partial(both_ways, network, low, each) for each in (nullcontext, fast_layers)
        }
        plain, ours = (time.best_ms for time in take_turns(calls, SECONDS, min_runs=2).values())
        rows.append([name, f"{plain:.0f}", f"{ours:.0f}", f"{plain / ours:.1f}"])
    print(f"{cpu()}; threads: {torch.get_num_threads()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
