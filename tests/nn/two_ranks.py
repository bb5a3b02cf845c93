"""Run by the tests: DDP and FSDP2 on two gloo ranks, against one process with the whole batch."""

import copy
import os
import sys

import torch
from architectures import NanoGpt
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from rungwise.nn.parametrize import parametrize


def sharded(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for block in model.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, scaled, tokens):
    optimizer = torch.optim.AdamW(scaled.param_groups(0.01, 0.1, eps=1e-4))
    for _ in range(3):
        optimizer.zero_grad()
        logits = model(tokens)[0].flatten(0, 1)
        functional.cross_entropy(logits, tokens.roll(1, 1).flatten()).backward()
        optimizer.step()


def run(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    base, stock, tokens = NanoGpt(32, 1, 16), NanoGpt(64, 2, 32), torch.randint(256, (4, 8))

    def scale(model):
        return parametrize(model, base, "completep", verbose=False)

    alone = copy.deepcopy(stock)
    train(alone, scale(alone), tokens)
    expected = alone(tokens)[0]
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        for wrap_first in (False, True):
            model = copy.deepcopy(stock)
            if not wrap_first:
                scale(model)
            model = wrap(model)
            train(model, scale(model), tokens.chunk(2)[rank])
            model.load_state_dict(model.state_dict())
            plain = copy.deepcopy(stock)
            whole = StateDictOptions(full_state_dict=True)
            plain.load_state_dict(get_model_state_dict(model, options=whole))
            for other in (model, plain):
                torch.testing.assert_close(other(tokens)[0], expected, rtol=1e-4, atol=1e-4)
    with torch.device("meta"):
        model = NanoGpt(128, 2, 32)
    scaled = scale(model)
    sharded(model).to_empty(device="cpu")
    scaled.initialize()
    assert abs(model.h[0].attn.c_attn.weight.full_tensor().std() - 0.01) < 5e-4
    train(model, scaled, tokens)
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
