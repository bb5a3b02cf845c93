import pytest
from pytest import approx


def test_branches_pay_for_the_trunk_once(cli, tmp_path):
    words = ("--branches", "100B, 25B,50B", "--plot", tmp_path / "branches.png", "--json")
    price = cli("schedule", *words).json
    assert (price["branched"], price["separate"]) == (115e9, 175e9)
    assert price["saved_share"] == approx(0.343, abs=5e-4)
    assert (tmp_path / "branches.png").read_bytes().startswith(b"\x89PNG")
    assert "Saved: 37.3%" in cli("schedule", "--branches", "1B,2B,4B,8B").stdout


def test_a_named_schedule_step_by_step(cli):
    shown = cli("schedule", "wsd", "--steps", 100, "--warmup-steps", 10, "--lr", 2, "--json").json
    assert shown["step"] == list(range(100))
    assert [shown["lr"][step] for step in (0, 1, 80, 99)] == approx([0, 0.2, 2, 0.1])


def test_the_schedule_of_a_plan(cli, tmp_path):
    cli("plan", "--params", "1B", "--tokens", "100B", "--out", tmp_path / "plan.json")
    shown = cli("schedule", tmp_path / "plan.json", "--plot", tmp_path / "rate.svg")
    assert "2,000 to 89,758" in shown.stdout
    assert "cosine to 1e-05" in (tmp_path / "rate.svg").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "",
        "spiral --steps 10",
        "--steps 10 --warmup-steps 11",
        "--steps 10 --plot rate.doc",
        "--branches 0",
        "--branches 25,000,000,50,000,000",
        "--branches 1B --decay-share 2",
        "cosine --branches 1B",
    ],
)
def test_refusals(cli, words):
    assert cli("schedule", *words.split()).status == 2
