import subprocess
import sys

import rungwise


def test_every_public_name_loads_and_is_no_module():
    assert {"parametrize", "fit_runs", "run_sweep"} <= set(rungwise.__all__)
    assert all(callable(getattr(rungwise, name)) for name in rungwise.__all__)


def run_without_torch(*words):
    hidden = "import sys; sys.modules.update(torch=None, tokenizers=None, transformers=None)"
    program = f"{hidden}; from rungwise.cli.app import main; main()"
    command = [sys.executable, "-c", program, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_without_torch_planning_works_and_training_names_the_extra(tmp_path):
    (runs := tmp_path / "runs.csv").write_text(
        "params,tokens,loss\n"
        + "".join(
            f"{n},{d},{1.7 + 400 / n**0.34 + 400 / d**0.28}\n"
            for n in (1e8, 2e8, 4e8)
            for d in (2e9, 4e9, 8e9)
        )
    )
    for words in (["plan"], ["fit", runs]):
        assert run_without_torch(*words, "--params", "1B", "--tokens", "20B").returncode == 0
    for words in (["demo"], ["train", "--data", "stdlib"]):
        refused = run_without_torch(*words, "--out", tmp_path / "out")
        assert (refused.returncode, "[train]" in refused.stderr) == (2, True)
