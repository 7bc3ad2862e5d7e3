import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from support import file_bytes, lora_model, make_tokenizer, predictions, stock_text, tokenized_tasks
from transformers import AutoModel


@torch.no_grad()
def features(model_folder, examples):
    model = AutoModel.from_pretrained(model_folder)
    states = [model(torch.tensor([e.prompt_ids])).last_hidden_state[0] for e in examples]
    return np.array([state.mean(0).double().numpy() for state in states])


def test_it_routes_as_ridge_regression_on_all_tasks_at_once(trained, flags, tiny_model):
    run, tasks = trained("routed_lora"), tokenized_tasks(*flags)
    last, train = run / "adapters/3-reverse", [e for task in tasks for e in task.train]
    ridge = Ridge(alpha=1, fit_intercept=False)
    ridge.fit(features(tiny_model, train), np.eye(3).repeat(16, axis=0))
    ours = load_file(last / "selector.safetensors")["weight"]
    np.testing.assert_allclose(ours, ridge.coef_, atol=1e-5)

    models, used = [lora_model(tiny_model, last / n) for n in "123"], set()
    for task in tasks:
        routes = ridge.predict(features(tiny_model, task.test)).argmax(1)
        pairs = zip(routes, task.test, strict=True)
        texts = [stock_text(models[n], make_tokenizer(), e.prompt_ids, 6) for n, e in pairs]
        assert [row["prediction"] for row in predictions(run)[f"3-{task.name}.jsonl"]] == texts
        used |= set(routes)
    assert used == {0, 1, 2}


def test_a_finished_adapter_keeps_its_bits(trained):
    first = file_bytes(trained("routed_lora") / "adapters/3-reverse/1")
    assert first == file_bytes(trained("seq") / "adapters/1-copy")
