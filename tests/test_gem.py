import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear, minimize
from support import assert_constrained_like

from baselines import gem


def scipy_projection(g, G):
    """SciPy's bounded least squares on the dual."""
    G = G[G.norm(dim=1) > 0].double()
    G = (G / G.norm(dim=1, keepdim=True)).numpy()
    v = lsq_linear(G.T, -g.double().numpy(), (0, np.inf), method="bvls", tol=1e-14).x
    return (g + torch.tensor(G.T @ v)).float()


@pytest.mark.parametrize(
    "kind", ["plain", "repeat", "opposite", "zero", "sum", "scales", "crowded"]
)
def test_the_projection_equals_scipys(kind):
    for seed in range(40):
        torch.manual_seed(seed)
        size = 3 if kind == "crowded" else 12  # more constraints than dimensions
        g, G = torch.randn(size), torch.randint(-64, 64, (3 + seed % 6, size)) / 32
        special = {"repeat": 2 * G[1], "opposite": -G[1], "zero": 0, "sum": G[1] + G[2]}
        G[0] = special.get(kind, G[0])
        if kind == "scales":
            G *= torch.logspace(-12, 6, len(G))[:, None]
        torch.testing.assert_close(gem.project(g, G), scipy_projection(g, G), rtol=0, atol=1e-5)


def test_the_dual_solves_the_primal_problem():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        g, G = rng.normal(size=6), rng.normal(size=(4, 6))
        nearest = minimize(
            lambda z, g=g: ((z - g) ** 2).sum(),
            np.zeros(6),
            method="SLSQP",
            constraints={"type": "ineq", "fun": G.dot},
            tol=1e-12,
        )
        assert gem.project(torch.tensor(g), torch.tensor(G)).numpy() == pytest.approx(
            nearest.x, abs=1e-5
        )


def test_a_gradient_that_opposes_nothing_keeps_its_bits():
    for g in (torch.tensor([0.1, 0.7]), torch.zeros(2)):
        assert torch.equal(gem.project(g, torch.eye(2)), g)


def test_training_is_a_plain_loop_with_one_constraint_a_task(trained, flags, tiny_model):
    def constrain(g, per_task):
        return scipy_projection(g, torch.stack([gradient for gradient, _ in per_task]))

    assert_constrained_like("gem", constrain, trained, flags, tiny_model)
