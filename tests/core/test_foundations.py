import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.counts import format_count, parse_count
from rungwise.core.divergence import has_diverged
from rungwise.core.errors import InputError
from rungwise.core.files import drafting
from rungwise.core.trial import Outcome


@pytest.mark.parametrize(
    "text", ["7B", "7b", " 7 B", "7e9", "7_000_000_000", "7,000,000,000", ".007T"]
)
def test_every_spelling_of_a_count(text):
    assert parse_count(text) == 7 * 10**9


@pytest.mark.parametrize("text", ["", "-1", "1.5", "7,5B", "0,125", "nan", "1e999", "7Bi", "True"])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(InputError, match="not a whole count"):
        parse_count(text)


@given(st.integers(1, 10**26))
def test_a_printed_count_can_be_typed_back(count):
    assert parse_count(format_count(count)) == pytest.approx(count, rel=0.005)


def test_divergence_is_a_lasting_loss_of_progress():
    healthy = 3 + 4 * np.exp(-np.arange(320) / 30) + np.random.default_rng(0).normal(0, 0.2, 320)
    assert not any(has_diverged(healthy[:end]) for end in range(321))
    assert not has_diverged(np.append(healthy, [9.0] * 32))
    assert has_diverged(np.append(healthy, [6.0] * 48))
    assert has_diverged(np.append(healthy, np.nan))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "plan.json").write_text("old")
    with pytest.raises(OSError, match="full"), drafting(path) as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("plan.json", "old")]


def test_a_file_from_a_later_release_is_named_as_such(tmp_path):
    (path := tmp_path / "result.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade rungwise"):
        Outcome.load(path)
