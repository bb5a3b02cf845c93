import pytest
import torch

from rungwise.core.recipe import Recipe
from rungwise.core.schedules import Schedule
from rungwise.core.shape import Shape
from rungwise.core.trial import Trial
from rungwise.corpus.prepare import prepare_corpus
from rungwise.corpus.spec import DataSpec
from rungwise.proxy.hardware import releasing_the_cpu


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)
    with releasing_the_cpu():
        yield


@pytest.fixture(scope="session")
def corpus(text_file, tmp_path_factory):
    spec = DataSpec(paths=(str(text_file),), vocab=320)
    return prepare_corpus(spec, tmp_path_factory.mktemp("tokens"))


@pytest.fixture
def make_trial(corpus):
    def make(*, shape=None, precision="fp32", seed=0, **recipe):
        sizes = {"width": 32, "depth": 2, "head_size": 8, "kv_heads": 2, "mlp_width": 48}
        settings = {"lr": 0.01, "batch_tokens": 64, "steps": 40}
        settings["schedule"] = Schedule(warmup_steps=4, decay_steps=8)
        return Trial(
            shape=Shape(**sizes | {"vocab": 320} | (shape or {})),
            recipe=Recipe(**settings | recipe),
            seq_len=16,
            seed=seed,
            precision=precision,
            data_digest=corpus.digest,
        )

    return make
