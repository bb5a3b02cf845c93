import json
import math

import pytest
import torch

from rungwise.core.errors import InputError
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tasks import Question, Tasks
from rungwise.proxy.readiness import LoopOptions, ready_learner
from rungwise.proxy.scoring import task_scores


def with_task(corpus, text_file, path):
    spec = DataSpec(paths=(str(text_file),), vocab=320, tasks={"t": str(path)})
    return prepare_corpus(spec, corpus.directory.parents[1])


@pytest.mark.parametrize("shape", [{}, {"experts": 4, "top_k": 2, "attention": "hybrid"}])
def test_scores_equal_the_loss_of_one_choice_at_a_time(
    corpus, text_file, task_file, make_trial, shape
):
    tasks = with_task(corpus, text_file, task_file).tasks
    options = LoopOptions(device=torch.device("cpu"), compile=False)
    learner = ready_learner(make_trial(shape=shape, init_std=0.3), None, options, 64)

    def nats(context, choice):
        ids, shares = (context + choice)[-17:], torch.zeros(1, 16)
        shares[0, len(ids) - 1 - len(choice) : len(ids) - 1] = 1
        return learner.loss(torch.tensor([ids + (7,) * (17 - len(ids))]), shares).item()

    right, bits, size = [], 0, 0
    for one in tasks.questions["t"]:
        each = [
            nats(one.context, c) / n for c, n in zip(one.choices, one.choice_bytes, strict=True)
        ]
        right.append(each.index(min(each)) == one.answer)
        bits += each[one.answer] * one.choice_bytes[one.answer] / math.log(2)
        size += one.choice_bytes[one.answer]
    expected = {"acc_t": sum(right) / len(right), "bpb_t": bits / size}
    assert task_scores(learner, tasks) == pytest.approx(expected, rel=1e-4)


def test_the_gap_before_a_choice_may_be_written_anywhere(corpus, text_file, tmp_path):
    forms = [("a e", ["i", "o"]), ("a e ", ["i", "o"]), ("a e", [" i", " o"])]
    lines = (json.dumps({"Context": c, "choices": a, "answer": "1", "id": 4}) for c, a in forms)
    (path := tmp_path / "t.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    scored = with_task(corpus, text_file, path)
    assert len(set(scored.tasks.questions["t"])) == 1
    assert scored.directory.parent == corpus.directory.parent  # the text was not tokenized again
    assert scored.digest != corpus.digest


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('{"context": "a", "choices": ["b", "c"], "answer": 2}', "line 1: answer counts from 0"),
        ('{"context": "a", "choices": ["b", " "], "answer": 0}', "a choice is empty"),
        ('{"context": "a", "choices": ["b", "c"]}', "answer is missing"),
        ('{"context": "a", "choi', "not one whole JSON object"),
        ("", "no question"),
        (json.dumps({"context": "a", "choices": ["b", "c " * 20], "answer": 0}), "seq_len is 16"),
    ],
)
def test_a_faulty_task_is_refused(corpus, text_file, tmp_path, line, fault):
    (path := tmp_path / "t.jsonl").write_text(line)
    with pytest.raises(InputError, match=fault):
        with_task(corpus, text_file, path).tasks.require_fit(16)


def test_a_large_micro_batch_does_not_enlarge_the_logits(make_trial, monkeypatch):
    options = LoopOptions(device=torch.device("cpu"), compile=False)
    learner, sizes = ready_learner(make_trial(), None, options, 2**16), []

    def logits(tokens):
        sizes.append(tokens.numel())
        return torch.zeros(*tokens.shape, 320)

    monkeypatch.setattr(learner, "logits", logits)
    question = Question(context=(1,) * 16, choices=((2,), (3,)), choice_bytes=(1, 1), answer=0)
    task_scores(learner, Tasks(questions={"t": (question,) * 100}))
    assert sizes == [2048, 1152]
