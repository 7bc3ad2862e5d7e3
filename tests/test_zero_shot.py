from statistics import fmean

from support import make_tokenizer, predictions, results, stock_text, tokenized_tasks
from transformers import AutoModelForCausalLM


def test_zero_shot_is_the_stock_model_and_one_row(trained, flags, tiny_model):
    run = trained("zero_shot", "--tasks", "copy:edit", "count:edit")
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), make_tokenizer()
    for task in tokenized_tasks(*flags, "--tasks", "copy", "count"):
        expected = [stock_text(stock, tokenizer, e.prompt_ids, 6) for e in task.test]
        assert [row["prediction"] for row in predictions(run)[f"0-{task.name}.jsonl"]] == expected
    scores = results(run)
    assert scores["R"] == [scores["zero_shot"]]
    assert (scores["acc"], scores["bwt"]) == ([fmean(scores["zero_shot"])], [None])
