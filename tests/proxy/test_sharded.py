"""The last of four ranks, whose communication is faked."""

import gc
import weakref

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from rungwise.corpus.tasks import Question, Tasks
from rungwise.proxy.decoder_learner import DecoderLearner
from rungwise.proxy.kernels import Kernels
from rungwise.proxy.own_model import OwnLearner, describe
from rungwise.proxy.scoring import task_scores
from rungwise.proxy.sharded import ShardedLearner
from rungwise.proxy.team import Team

CPU = torch.device("cpu")
NESTED = """
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(320, width), nn.Linear(width, 320)
        self.layers = nn.ModuleList([nn.ModuleList([nn.LayerNorm(width), nn.Linear(width, width)])])

    def forward(self, tokens):
        x = self.embedding(tokens)
        for norm, mix in self.layers:
            x = x + mix(norm(x))
        return self.head(x)

def build(width):
    return Model(width)
"""


@pytest.fixture
def team():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    yield Team(3, 4)
    torch.distributed.destroy_process_group()


def test_no_whole_weight_outlives_sharding(make_trial, team):
    whole = DecoderLearner(make_trial(), CPU, Kernels())
    weights = [weakref.ref(weight) for weight in whole.model.parameters()]
    ShardedLearner(whole, CPU, team)
    gc.collect()
    assert all(weight() is None for weight in weights)


def test_layers_in_nested_lists_are_sharded_and_scored(make_trial, team, tmp_path):
    (path := tmp_path / "nested.py").write_text(NESTED)
    trial = make_trial().replace(shape=describe(f"{path}:build", 32, 1, 8, 320, 16))
    learner = ShardedLearner(OwnLearner(trial, CPU), CPU, team)
    learner.rehearse()
    question = Question(context=(1, 2), choices=((3,), (4, 5)), choice_bytes=(1, 2), answer=0)
    assert task_scores(learner, Tasks(questions={"t": (question,)})).keys() == {"acc_t", "bpb_t"}
