"""Each guide is followed from top to bottom, in a folder that holds only examples/.

| Block | Effect |
|---|---|
| `sh`, `python` | Run, and must succeed |
| any, with `title="FILE"` | Written to that file |
| `text` | Each line, but for `...`, was printed by the block that ran last |
| any other, such as `console` | Only shown: for what needs a cluster |
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.stem)
def test_the_guide_can_be_followed(guide, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    printed = None
    for language, title, content in BLOCK.findall(guide.read_text("utf-8")):
        if title:
            (tmp_path / title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title).write_text(content, "utf-8")
        elif language in RUNNERS:
            finished = subprocess.run(
                [*RUNNERS[language], content],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            assert finished.returncode == 0, content + finished.stdout
            printed = finished.stdout
        elif language == "text":
            for line in content.replace("...", "\n").splitlines():
                assert line.strip() in printed
    assert printed is not None, "The guide runs nothing."
