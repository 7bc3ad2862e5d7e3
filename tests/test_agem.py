import pytest
import torch
from support import assert_constrained_like

from baselines import agem


@pytest.mark.parametrize(
    ("g", "r", "expected"),
    [
        ([1, -2], [0, 3], [1, 0]),
        ([-3, 1], [1, 1], [-2, 2]),
        ([1, 2], [0, 3], [1, 2]),
        ([1, 2], [0, 0], [1, 2]),
        ([1, -2], [0, 1e-30], [1, 0]),
    ],
)
def test_the_projection_is_the_closed_form(g, r, expected):
    assert agem.project(torch.tensor(g), torch.tensor(r)).tolist() == pytest.approx(expected)


def test_training_is_a_plain_loop_with_one_reference_from_all_memory(trained, flags, tiny_model):
    def constrain(g, per_task):
        r = sum(gradient * tokens for gradient, tokens in per_task)
        return g - min(g @ r, 0) / (r @ r) * r

    assert_constrained_like("agem", constrain, trained, flags, tiny_model)
