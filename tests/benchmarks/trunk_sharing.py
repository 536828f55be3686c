"""Time each architecture's frozen trunk and trainable tail on one CPU thread, to bound the gain from trunk sharing.

    PYTHONPATH=tests python -m benchmarks.trunk_sharing [IMAGE_SIZE]

Each time is the minimum of five interleaved repeats on 16 tiles, with random weights. The tail's time includes the
backward pass and the Adam step. The maximum speedup assumes five trials per trunk evaluation, as in a search of about
100 epochs whose longest trial has 20: five unfused trunks and five tails, divided by one fused trunk and five tails.
"""

import argparse
import timeit

import torch

from benchmarks.markdown_table import print_header, print_row
from histotune.core.recipes import Recipe
from histotune.inference.predict import disable_malloc_trimming
from histotune.models import profiling
from histotune.models.architectures import PAPER_ARCHITECTURES
from histotune.models.cpu import fusion
from histotune.models.hardware import DTYPES, detect_hardware
from histotune.models.network import build_network

TILE_COUNT = 16
TRIAL_COUNT = 5
REPEAT_COUNT = 5


def measure_minimum_seconds(*functions):
    """Call the functions in turn `REPEAT_COUNT` times, and return the shortest time of each."""
    repeats = [[timeit.timeit(function, number=1) for function in functions] for _ in range(REPEAT_COUNT)]
    return [min(times) for times in zip(*repeats, strict=True)]


def measure_architecture(model, image_size, hardware):
    """Return the cells of the architecture's row."""
    recipe = Recipe(model=model, depth=1, head="dense", image_size=image_size, pretrained=False)
    network, tiles = build_network(recipe, 3), torch.rand(TILE_COUNT, image_size, image_size, 3).permute(0, 3, 1, 2)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, 1e-6, fused=True)
    unfused_trunk = hardware.autocast()(network.forward_trunk)
    fused_trunk = hardware.autocast()(fusion.fuse_trunk(network, DTYPES[hardware.precision]))
    features = fused_trunk(tiles)

    def train_tail():
        hardware.autocast()(network.forward_tail)(*features).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    batch_seconds = measure_minimum_seconds(lambda: unfused_trunk(tiles), lambda: fused_trunk(tiles), train_tail)
    unfused_ms, fused_ms, tail_ms = (1e3 * seconds / TILE_COUNT for seconds in batch_seconds)
    gflops = profiling.profile_network(recipe, 3).trunk_flops / fused_ms / 1e6
    speedup = TRIAL_COUNT * (unfused_ms + tail_ms) / (fused_ms + TRIAL_COUNT * tail_ms)
    return [model, f"{unfused_ms:.1f}", f"{fused_ms:.1f}", f"{gflops:.0f}", f"{tail_ms:.1f}", f"{speedup:.1f}×"]


def main():
    """Print one row for each of CRC-BayTune's architectures."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image_size", nargs="?", type=int, default=128, help="in pixels (default: 128)")
    image_size = parser.parse_args().image_size
    disable_malloc_trimming()
    torch.set_num_threads(1)
    hardware = detect_hardware()
    matrix = torch.rand(2048, 2048).to(DTYPES[hardware.precision])
    peak_gflops = 2 * len(matrix) ** 3 / measure_minimum_seconds(lambda: matrix @ matrix)[0] / 1e9
    print(f"{hardware.processor}, {hardware.precision}, {image_size} px.")
    print(f"A large matrix product runs at {peak_gflops:.0f} GFLOP/s.\n")
    print_header(["ms per tile", "Trunk, unfused", "Trunk, fused", "Fused GFLOP/s", "Tail", "Maximum speedup"])
    for architecture in PAPER_ARCHITECTURES[:8]:
        print_row(measure_architecture(architecture.name, image_size, hardware))


if __name__ == "__main__":
    main()
