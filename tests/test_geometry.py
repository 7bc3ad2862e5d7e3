import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from support import GRADED, flat, lora_model, make_model, stock_hidden, tokenized_tasks, trainable
from transformers import AutoModelForSeq2SeqLM

from analysis import geometry
from data_prep import InputError


def cka(x, y):
    return geometry.linear_cka(geometry.moments(x, y))


def kernel_cka(x, y):
    centring = torch.eye(len(x), dtype=torch.float64) - 1 / len(x)
    K, L = (centring @ z.double() @ z.double().T @ centring for z in (x, y))
    return float((K @ L).trace() / ((K @ K).trace() * (L @ L).trace()).sqrt())


@given(st.integers(0, 999), st.integers(3, 30), st.integers(1, 12), st.floats(0.01, 100))
def test_cka_is_the_kernel_form_and_ignores_rotation_shift_and_scale(seed, rows, width, scale):
    torch.manual_seed(seed)
    x, y, square = (torch.randn(n, width, dtype=torch.float64) for n in (rows, rows, width))
    assert cka(x, x) == pytest.approx(1)
    assert cka(x, y) == pytest.approx(kernel_cka(x, y))
    assert cka(scale * x @ torch.linalg.qr(square).Q + 1, y) == pytest.approx(cka(x, y), abs=1e-6)


@pytest.mark.usefixtures("pictures")
def test_every_figure_equals_one_from_stock_models(trained, flags, tiny_model, tmp_path):
    run, plain = trained("ilora", *GRADED), trained("ilora", *GRADED, "--beta", 0)
    geometry.main([str(run), str(plain), "--micro-batch-tokens", "50", "--out", str(tmp_path)])
    replay, ours = json.loads((tmp_path / "geometry.json").read_text())["runs"]
    assert (replay["beta"], ours["beta"]) == (0, 0.9)
    assert replay["weight_distance"]["slow"] == replay["weight_distance"]["fast"]

    examples, states = tokenized_tasks(*flags)[0].test, {}
    for name in ("fast", "slow"):
        models = [
            lora_model(tiny_model, run / f"adapters/{s}/{name}") for s in ("1-copy", "2-count")
        ]
        states[name] = [torch.cat([stock_hidden(m, e) for e in examples]).detach() for m in models]
        distance = torch.dist(*(flat(trainable(model)) for model in models)).item()
        assert ours["weight_distance"][name] == pytest.approx(distance, rel=1e-5)
        assert 1 - ours["cka"][name] == pytest.approx(1 - kernel_cka(*states[name]), rel=1e-3)
    origin, change = states["slow"][0], ours["landscape"]["change"]
    zero, one = map(ours["landscape"]["axis"].index, (0, 1))
    expected = [(states[name][1] - origin).square().mean().item() for name in ("fast", "slow")]
    assert [change[zero][one], change[one][zero]] == pytest.approx(expected, rel=1e-3)
    assert change[zero][zero] == 0 and imread(tmp_path / "geometry.png").std() > 0.05


def test_an_encoder_decoders_embeddings_are_those_of_both_stacks(trained, flags, tmp_path):
    model = make_model("t5", tmp_path / "t5")
    run = trained("ilora", *GRADED[:3], "--model", model)
    geometry.main([str(run), "--points", "2", "--out", str(tmp_path)])
    states = []
    for stage in sorted(run.glob("adapters/*")):
        stock, parts = AutoModelForSeq2SeqLM.from_pretrained(stage / "fast"), []
        for e in tokenized_tasks(*flags, "--model", model)[0].test:
            prompt, answer = torch.tensor([e.prompt_ids]), torch.tensor([e.answer_ids])
            output = stock(prompt, labels=answer, output_hidden_states=True)
            parts += [output.encoder_last_hidden_state[0], output.decoder_hidden_states[-1][0]]
        states.append(torch.cat(parts).detach())
    ours = json.loads((tmp_path / "geometry.json").read_text())["runs"][0]["cka"]["fast"]
    assert 1 - ours == pytest.approx(1 - kernel_cka(*states), rel=1e-2)


def test_a_run_without_two_learners_or_that_stage_is_refused(trained, tmp_path):
    with pytest.raises(InputError, match="no fast and slow learner"):
        geometry.main([str(trained("seq", *GRADED)), "--out", str(tmp_path)])
    with pytest.raises(InputError, match="--stage 4"):
        geometry.main([str(trained("ilora", *GRADED)), "--stage", "4", "--out", str(tmp_path)])


def test_no_float64_is_made_on_a_device_that_may_lack_it():
    class OnMac(torch.Tensor):
        def double(self):
            raise TypeError("MPS has no float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    before, after = (torch.tensor([pair]).as_subclass(OnMac) for pair in ([1.0, 1.0], [4.0, 5.0]))
    assert geometry.weight_distance({"w": before}, {"w": after}) == 5
    assert geometry.moments(before, after)[0].tolist() == [1, 1, 1, 4, 5]
