import copy

import pytest
import torch

from rungwise.core.errors import InputError
from rungwise.nn.lion import Lion, Sgdw
from rungwise.nn.muon import Muon, clip_qk, orthogonalize


def weights(*shapes):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]


def moves(optimizer, parameters, steps=3, gradient=torch.randn_like):
    before = [weight.detach().clone() for weight in parameters]
    torch.manual_seed(1)
    for _ in range(steps):
        for weight in parameters:
            weight.grad = gradient(weight)
        optimizer.step()
    return [weight.detach() - start for weight, start in zip(parameters, before, strict=True)]


def test_newton_schulz_gives_the_published_values():
    matrix = torch.diag(torch.tensor([0.1, 0.99**0.5]))[None]
    reached = [orthogonalize(matrix, steps)[0, 0, 0].item() for steps in (1, 5)]
    assert reached == pytest.approx([0.3397, 0.7121], abs=1e-4)


@pytest.mark.parametrize(("ours", "theirs"), [("original", "original"), ("rms", "match_rms_adamw")])
def test_muon_matches_torchs_within_bf16_error(ours, theirs):
    shapes = [(32, 32)] * 3 + [(96, 32), (32, 96), (96, 32)]
    mine, reference = weights(*shapes), weights(*shapes)
    muon = Muon([{"params": mine, "use_muon": True}], lr=0.02, muon_scaling=ours)
    expected = moves(torch.optim.Muon(reference, lr=0.02, adjust_lr_fn=theirs), reference)
    for move, wanted in zip(moves(muon, mine), expected, strict=True):
        assert (move - wanted).norm() / wanted.norm() < 0.02


def test_other_groups_take_torchs_adamw_and_the_state_reloads():
    mine, reference = weights((8,), (9, 4)), weights((8,), (9, 4))
    adamw = torch.optim.AdamW(reference, lr=0.01, weight_decay=0.1, betas=(0.9, 0.95))
    first, second = (Muon([{"params": mine, "use_muon": False}], lr=0.01) for _ in range(2))
    torch.testing.assert_close(moves(first, mine), moves(adamw, reference))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(moves(second, mine), moves(adamw, reference))


def test_fused_experts_and_transposed_weights_are_plain_matrices():
    gradient = torch.randn(3, 16, 48, generator=torch.Generator().manual_seed(0))

    def move(gradient, **group):
        weight = weights(gradient.shape)
        settings = {"muon_scaling": "spectral", "dtype": torch.float32}
        muon = Muon([{"params": weight, "use_muon": True, **group}], 0.1, 0, **settings)
        return moves(muon, weight, gradient=lambda _: gradient.contiguous())[0]

    torch.testing.assert_close(move(gradient)[1], move(gradient[1]))
    torch.testing.assert_close(move(gradient[1].T, transposed=True).T, move(gradient[1]))


def test_muon_does_not_guess_which_weights_are_hidden():
    with pytest.raises(InputError, match="use_muon"):
        Muon(weights((4, 4)))
    with pytest.raises(InputError, match="only matrices"):
        Muon([{"params": weights((4,)), "use_muon": True}])


def test_qk_clip_gives_kimis_factors():
    query, key = torch.ones(4, 3), torch.ones(4, 3)
    clip_qk(query, key, torch.tensor([400.0, 50.0]))
    assert query[:, 0].tolist() == key[:, 0].tolist() == [0.5, 0.5, 1, 1]


def test_lion_follows_the_sign_of_its_blend():
    weight = torch.nn.Parameter(torch.ones(2))
    lion = Lion([weight], lr=0.1, weight_decay=1)
    for gradient in ([100.0, 1.0], [-1.0, -1.0]):  # the moment is then (1, 0.01)
        weight.grad = torch.tensor(gradient)
        lion.step()
    assert weight.tolist() == pytest.approx([0.8 * 0.9 - 0.1, 0.8 * 0.9 + 0.1])


def test_sgd_is_torchs_but_for_its_decay():
    mine, reference = weights((5,)), weights((5,))
    expected = moves(torch.optim.SGD(reference, lr=0.1, momentum=0.9), reference)
    torch.testing.assert_close(moves(Sgdw(mine, lr=0.1), mine), expected)
    start = mine[0].detach().clone()
    moves(Sgdw(mine, lr=0.1, weight_decay=1), mine, gradient=torch.zeros_like)
    torch.testing.assert_close(mine[0].detach(), start * 0.9**3)
