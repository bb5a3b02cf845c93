import json
import os
import random
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from rungwise.cli.app import main

collect_ignore_glob = ["*/two_ranks.py", "*/fake_trainer.py", "*/ray_cluster.py"]  # scripts
os.environ["OMP_NUM_THREADS"] = "1"  # the cores are taken by pytest's workers
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout, parse_constant=pytest.fail)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command's real entry point in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["rungwise", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """Sentences of a small made-up grammar: enough structure for a tiny model to learn."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioustrnlk", k=draw.randint(2, 6))) for _ in range(120)]
    followers = {word: draw.sample(words, 4) for word in words}

    def document():
        chain = [draw.choice(words)]
        for _ in range(150):
            chain.append(draw.choice(followers[chain[-1]]))
        return json.dumps({"text": " ".join(chain)})

    path = tmp_path_factory.mktemp("text") / "documents.jsonl"
    path.write_text("\n".join(document() for _ in range(500)))
    return path


@pytest.fixture(scope="session")
def task_file(text_file):
    """Which of four words comes next in those sentences."""
    draw, lines = random.Random(0), text_file.read_text().splitlines()
    chains = [json.loads(line)["text"].split() for line in lines[:30]]
    path = text_file.with_name("task.jsonl")
    with path.open("w") as file:
        for chain in chains:
            cut, answer, choices = draw.randint(1, 9), draw.randrange(4), draw.sample(chain, 3)
            choices.insert(answer, chain[cut])
            question = {"context": " ".join(chain[:cut]), "choices": choices, "answer": answer}
            print(json.dumps(question), file=file)
    return path
