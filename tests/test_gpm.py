import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import lora_model, state, stock_hidden, tokenized_tasks
from transformers import AutoModelForCausalLM

import causal_lm
from baselines import gpm


def bases(run):
    return {name: basis for name, basis in state(run).items() if name != "theta"}


def change(run, before, after, weight):
    old, new = (load_file(run / f"adapters/{s}/adapter_model.safetensors") for s in (before, after))
    return new[weight] - old[weight]


@pytest.mark.parametrize("lora_b", ["frozen", "free"])
def test_the_change_after_adamw_is_orthogonal_to_the_stored_basis(trained, lora_b):
    run = trained("gpm", "--energy", 0.8, "--lora-b", lora_b)
    assert len(bases(run)) == 4
    for name, basis in bases(run).items():
        assert 0 < basis.shape[1] < 32
        torch.testing.assert_close(basis.T @ basis, torch.eye(basis.shape[1]))
        moved = change(run, "2-count", "3-reverse", f"{name}.lora_A.weight")
        assert (moved @ basis).norm() < 1e-4 * moved.norm()
        assert change(run, "1-copy", "3-reverse", f"{name}.lora_B.weight").any() == (
            lora_b == "free"
        )


def test_the_basis_is_numpys_svd_of_the_layers_inputs(trained, flags, tiny_model):
    run = trained("gpm", "--tasks", "copy", "count", "--memory-fraction", 1, "--energy", 0.9)
    model = lora_model(tiny_model, run / "adapters/1-copy")
    for name, basis in bases(run).items():
        inputs = []
        layer = model.get_submodule(name)
        hook = layer.register_forward_pre_hook(lambda _, x, seen=inputs: seen.append(x[0][0]))
        for example in tokenized_tasks(*flags)[0].train:
            stock_hidden(model, example)
        hook.remove()
        _, singular, directions = np.linalg.svd(torch.cat(inputs).detach().double().numpy(), False)
        kept = directions[: np.searchsorted(np.cumsum(singular**2) / np.sum(singular**2), 0.9) + 1]
        np.testing.assert_allclose(basis @ basis.T, kept.T @ kept, atol=1e-4)


def test_layers_in_groups_give_the_same_bases(trained, flags, tmp_path, monkeypatch):
    whole, sizes = trained("gpm"), []

    def counted(model, layers, examples):
        sizes.append(len(layers))
        return causal_lm.input_moments(model, layers, examples)

    monkeypatch.setattr("ilora_core.model.forward._GROUP_BYTES", 3 * 4 * 32**2)
    monkeypatch.setattr(gpm, "input_moments", counted)
    gpm.main([*flags, "--out", str(tmp_path)])
    assert sizes == [3, 1, 3, 1]
    torch.testing.assert_close(state(tmp_path), state(whole), rtol=0, atol=0)


def test_an_adapters_embeddings_learn_the_first_task_and_then_stay(flags, tiny_model, tmp_path):
    lora = LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"])
    start, run = tmp_path / "start", tmp_path / "run"
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora).save_pretrained(start)
    gpm.main([*flags, "--init-adapter", str(start), "--out", str(run)])
    embedding = "base_model.model.model.embed_tokens.lora_embedding_A"
    assert load_file(run / "adapters/1-copy/adapter_model.safetensors")[embedding].any()
    assert not change(run, "1-copy", "3-reverse", embedding).any()
    assert len(bases(run)) == 2
    assert all(change(run, "1-copy", "2-count", f"{n}.lora_A.weight").any() for n in bases(run))


def test_a_basis_grows_by_what_it_lacks_and_no_more():
    first, moment = torch.eye(4)[:, :1], torch.diag(torch.tensor([50.0, 5.0, 45.0, 0.0]))
    for energy, spanned in {
        0: [1, 0, 0, 0],
        0.4: [1, 0, 0, 0],
        0.9: [1, 0, 1, 0],
        1: [1, 1, 1, 0],
    }.items():
        assert gpm.grown_basis(first, moment, energy).square().sum(1).tolist() == spanned
