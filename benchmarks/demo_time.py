"""Wall time and peak memory of `rungwise demo`, from cold compiler caches.

python benchmarks/demo_time.py [--out DIR]

Memory is the resident size of all its processes together, compilers included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil


def resident_bytes(process):
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += member.memory_info().rss
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile() as printed:
        environment = os.environ | {"TMPDIR": cold, "TORCHINDUCTOR_CACHE_DIR": f"{cold}/inductor"}
        command = [
            sys.executable,
            "-m",
            "rungwise",
            "demo",
            "--json",
            "--out",
            out or f"{cold}/demo",
        ]
        started, peak = time.perf_counter(), 0
        demo = psutil.Popen(command, env=environment, stdout=printed, stderr=subprocess.DEVNULL)
        while demo.poll() is None:
            peak = max(peak, resident_bytes(demo))
            time.sleep(0.25)
        seconds = time.perf_counter() - started
        printed.seek(0)
        result = json.load(printed)
    print(f"{seconds:.0f} s, {peak / 1e9:.2f} GB, {result['runs']} runs")
    print(f"predicted {result['plan']['recipe']['loss']}, measured {result['verified']['loss']}")


if __name__ == "__main__":
    main()
