"""A trained model's accuracy on multiple-choice tasks, and its loss on their right answers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from rungwise.corpus.tasks import Question, Tasks
from rungwise.proxy.learner import Learner

MOST_TOKENS = 2048  # per pass: unlike training, scoring holds all of their logits at once


def task_scores(learner: Learner, tasks: Tasks) -> dict[str, float]:
    """As the columns of a run table: acc_TASK, and bpb_TASK in bits per byte."""
    scores = {}
    for name, questions in tasks.questions.items():
        counts = [len(one.choices) for one in questions]
        losses = np.split(_choice_losses(learner, questions), np.cumsum(counts)[:-1])
        pairs = list(zip(questions, losses, strict=True))
        right = [(nats / one.choice_bytes).argmin() == one.answer for one, nats in pairs]
        bits = sum(float(nats[one.answer]) for one, nats in pairs) / math.log(2)
        if math.isfinite(bits):
            scores[f"acc_{name}"] = float(np.mean(right))
            scores[f"bpb_{name}"] = bits / sum(one.choice_bytes[one.answer] for one in questions)
    return scores


def _choice_losses(learner: Learner, questions: Sequence[Question]) -> np.ndarray:
    """In nats. Choices are batched by length, and padded on the right, where nothing looks."""
    seq_len = learner.trial.seq_len
    rows = [(one.context + ids)[-seq_len - 1 :] for one in questions for ids in one.choices]
    ends = torch.tensor([len(row) - 1 for row in rows])
    starts = ends - torch.tensor([len(ids) for one in questions for ids in one.choices])
    losses, waiting = torch.zeros(len(rows)), ends.argsort(descending=True, stable=True)
    tokens = min(learner.micro_batch_sequences * seq_len, max(MOST_TOKENS, seq_len))
    while len(waiting):
        longest = int(ends[waiting[0]])
        size = tokens // longest
        batch, waiting = waiting[:size], waiting[size:]
        ids = pad_sequence([torch.tensor(rows[row]) for row in batch.tolist()], batch_first=True)
        ids, positions = ids.to(learner.device), torch.arange(longest)
        logits = learner.logits(ids[:, :-1]).flatten(0, 1)
        each = functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
        counted = (starts[batch, None] <= positions) & (positions < ends[batch, None])
        losses[batch] = each.cpu().view(counted.shape).where(counted, 0).sum(1)
    return losses.numpy()
