import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rungwise.core.errors import InputError
from rungwise.sweep import ladder as ladders
from rungwise.sweep.study import Study, read_study, write_example_study
from rungwise.sweep.trunks import Lattice, Point


def lay_out(study, vocab):
    return ladders.lay_out(study, lambda width, depth: study.model.built_in(width, depth, vocab))


def study(width=4096, tokens="300B", budget=None, **sections):
    return Study(
        data={"paths": ["stdlib"]},
        model={"depth": 32, "head_size": 128, "seq_len": 4096, "heads_per_kv_head": 2},
        target={"width": width, "tokens": tokens},
        budget=budget or {"target_runs": 0.1},
        **sections,
    )


@given(st.integers(6, 40), st.integers(10**9, 10**13), st.floats(0.2, 20))
def test_a_ladder_fits_its_budget_and_stays_below_the_target(groups, tokens, target_runs):
    ladder = lay_out(study(256 * groups, tokens, {"target_runs": target_runs}), vocab=32_000)
    assert ladder.expected_flops <= ladder.budget_flops
    assert len(ladder.widths) == 3
    assert ladder.widths[-1] <= 128 * groups
    assert ladder.lengths_tokens[-1] <= tokens / 2
    assert all(
        length % ladder.max_batch_tokens(ladder.widths[0]) == 0 for length in ladder.lengths_tokens
    )


@pytest.mark.parametrize(
    ("unit", "little", "asked"),
    [("flops", "1e12", r"needs (\S+) FLOPs"), ("target_runs", 1e-6, r"target_runs = (\S+)\.")],
)
def test_the_budget_that_a_refusal_asks_for_is_enough(unit, little, asked):
    with pytest.raises(InputError, match="too small") as refusal:
        lay_out(study(budget={unit: little}), vocab=32_000)
    budget = {unit: float(re.search(asked, str(refusal.value))[1])}
    assert lay_out(study(budget=budget), vocab=32_000).widths == (256, 512, 768)


@given(st.integers(-12, -4), st.integers(0, 8), st.integers(-3, 3))
def test_the_lengths_of_a_point_share_one_trunk(lr_log2, sequences_log2, decay_log2):
    ladder = lay_out(study(), vocab=32_000)
    lattice = Lattice(ladder=ladder, precision="bf16", data_digest="x")
    point = Point(lr_log2=lr_log2, sequences_log2=sequences_log2, decay_log2=decay_log2)
    trunk = lattice.trunk(ladder.widths[0], point, ladder.lengths_tokens)
    other = lattice.trunk(ladder.widths[0], point.replace(replica=1), ladder.lengths_tokens)
    assert len({trial.trunk_id for trial in trunk.trials}) == 1
    assert len({trial.history_id(trial.recipe.steps) for trial in trunk.trials}) == 3
    assert other.trials[0].trunk_id != trunk.trials[0].trunk_id
    assert tuple(trial.recipe.tokens for trial in trunk.trials) == ladder.lengths_tokens
    assert sum(trunk.flops()) == pytest.approx(ladder.trunk_flops(trunk.width), rel=0.01)


def test_the_example_is_valid_with_every_comment_switched_on(tmp_path):
    write_example_study(path := tmp_path / "study.toml")
    ladder = lay_out(read_study(path), vocab=1024)
    assert 2 * ladder.widths[-1] <= ladder.study.target.width
    path.write_text(re.sub(r"(?m)^# (?!flops)(\w+ = )", r"\1", path.read_text()))
    switched_on = read_study(path)
    assert switched_on.data.tokenizer == str(tmp_path / "tokenizer.json")
    assert switched_on.training.replace(precision=None) == ladder.study.training


def test_init_never_replaces_a_file(cli, tmp_path):
    (path := tmp_path / "study.toml").write_text("mine")
    assert (cli("init", path).status, path.read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth = 2", "depht = 2", "model.depht is not a known key"),
        ("width = 128", "width = 100", "not a multiple"),
        ('tokens = "480K"', "tokens = 2M", "need quotes"),
        ('tokens = "480K"', 'tokens = "2,5M"', "target.tokens"),
        ('tokens = "480K"', "tokens = 2000", "too short"),
        ("# flops = 1e19", "flops = 1e19", "either flops or target_runs"),
        ("# warmup_share = 0.05", "warmup_share = 0.3", "no stable phase"),
    ],
)
def test_a_faulty_study_names_the_cause(tmp_path, old, new, message):
    write_example_study(path := tmp_path / "study.toml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        lay_out(read_study(path), vocab=1024)


def test_a_study_saved_on_windows_reads_the_same(tmp_path):
    write_example_study(path := tmp_path / "study.toml")
    clean = read_study(path)
    text = path.read_text().replace("[model]", "[Model]").replace('"2M"', '"2,000,000"')
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_study(path) == clean


@given(st.integers(16, 40), st.integers(10**10, 10**13), st.floats(1, 20))
def test_isoflop_rungs_cost_the_same_and_their_batches_divide_them(groups, tokens, target_runs):
    chosen = study(256 * groups, tokens, {"target_runs": target_runs}, ladder={"layout": "isoflop"})
    ladder = lay_out(chosen, vocab=32_000)
    assert ladder.expected_flops <= ladder.budget_flops
    costs = [ladder.trunk_flops(width) for width in ladder.widths]
    assert len(costs) >= 3
    assert max(costs) / min(costs) < 1.07
    for width in ladder.widths:
        assert ladder.lengths_of(width)[0] % ladder.max_batch_tokens(width) == 0


def test_a_variant_is_the_study_with_its_changes():
    changes = {"dense": {}, "sparse": {"model": {"experts": 8}, "training": {"optimizer": "muon"}}}
    both = study(variants=changes)
    assert both.variant("dense") == study()
    assert study().differences(both.variant("sparse")) == [
        "model.experts was 1, now 8",
        "training.optimizer was adamw, now muon",
    ]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"alone": {}}, "list 2 to 12"),
        ({"a": {}, "../b": {}}, "names a folder"),
        ({"a": {}, "b": {"data": {"paths": ["other"]}}}, "one tokenizer and validation set"),
        ({"a": {}, "b": {"target": {"width": 1}}}, "variants.b.target is not a known key"),
        ({"a": {}, "b": {"model": {"expert": 8}}}, "variants.b: model.expert is not a known key"),
    ],
)
def test_variants_that_cannot_be_compared_are_refused(variants, message):
    with pytest.raises(InputError, match=message):
        Study.parse(dict(study()) | {"variants": variants}, "The study").variant("b")
