"""The time and verdict of `rungwise check` on each family's full-size config, start-up included.

python benchmarks/check_models.py [FAMILY...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# transformers' defaults for these are published models, from GPT-2 small to Mixtral 8x7B.
FAMILIES = "llama", "gpt2", "qwen3", "gemma", "gemma3_text", "gpt_neox", "olmo2", "mixtral"
FUNCTIONS = "NanoGpt", "mlp"
BUILDERS = Path(__file__).parents[1] / "tests/nn/architectures.py"


def run(model, *options):
    start = time.perf_counter()
    command = [sys.executable, "-m", "rungwise", "check", model, "--json", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    steepest = max(trend["slope"] or 0 for trend in result["trends"])
    return f"{result['verdict']} in {time.perf_counter() - start:4.1f} s, steepest {steepest:+.2f}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        for name in sys.argv[1:] or (*FAMILIES, *FUNCTIONS):
            config.write_text(json.dumps({"model_type": name}))
            model = f"{BUILDERS}:{name}" if name in FUNCTIONS else config
            standard = run(model, "--parametrization", "standard")
            print(f"{name:12} completep: {run(model)};  standard: {standard}", flush=True)


if __name__ == "__main__":
    main()
