"""The time of whole `rungwise` processes, against the 0.4 s that `plan` and `--help` may take.

python benchmarks/startup.py [--repeats 20]
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

LIMIT_SECONDS = 0.4
COMMANDS = (
    "--help",
    "plan --params 7B --tokens 1.4T",
    "plan --flops 1e23 --inference-tokens 1T --unique-tokens 300B --gpus 512 --json",
)


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    repeats = parser.parse_args().repeats
    rungwise = Path(sys.executable).with_name("rungwise")
    medians = []
    for words in COMMANDS:
        command = [rungwise, *words.split()]
        seconds(command)  # the first run compiles the bytecode
        times = [seconds(command) for _ in range(repeats)]
        medians.append(statistics.median(times))
        print(f"median {medians[-1]:.3f} s, slowest {max(times):.3f} s: rungwise {words}")
    sys.exit(max(medians) >= LIMIT_SECONDS)


if __name__ == "__main__":
    main()
