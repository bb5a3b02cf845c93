"""One Muon step on a ladder-sized Llama's matrices, against torch.optim.Muon, on one core.

python benchmarks/muon_speed.py [--widths 32 64 128 256]
"""

import argparse
import statistics
import time

import torch

from rungwise.nn.muon import Muon


def matrices(width, depth=4):
    torch.manual_seed(0)
    block = [(width, width)] * 4 + [(3 * width, width)] * 2 + [(width, 3 * width)]
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in block * depth]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128, 256])
    torch.set_num_threads(1)
    for width in parser.parse_args().widths:
        mine, theirs = matrices(width), matrices(width)
        ours = Muon([{"params": mine, "use_muon": True}], muon_scaling="original")
        seconds = {ours: [], torch.optim.Muon(theirs): []}
        for _ in range(30):
            for optimizer, taken in seconds.items():
                started = time.perf_counter()
                optimizer.step()
                taken.append(time.perf_counter() - started)
        own, peer = (1e3 * statistics.median(taken) for taken in seconds.values())
        moved, wanted = (torch.nn.utils.parameters_to_vector(side) for side in (mine, theirs))
        print(
            f"width {width}: {own:.2f} against {peer:.2f} ms, {peer / own:.2f}x; "
            f"the updates differ by {(moved - wanted).norm() / wanted.norm():.2%}"
        )


if __name__ == "__main__":
    main()
