from support import script

import causal_lm


def test_an_epoch_is_the_task_and_a_fixed_sample_of_each_old_one(flags, tmp_path, monkeypatch):
    seen = []

    def spy(model, batch):
        seen.extend(batch)
        return causal_lm.answer_loss(model, batch)

    monkeypatch.setattr(script("er"), "answer_loss", spy)
    script("er").main([*flags, "--memory-fraction", "0.25", "--out", str(tmp_path)])
    first, second, third = seen[:16], seen[16:36], seen[36:]
    assert sorted(e.task for e in set(second)) == ["copy"] * 4 + ["count"] * 16
    assert sorted(e.task for e in set(third)) == ["copy"] * 4 + ["count"] * 4 + ["reverse"] * 16
    assert len(third) == 24 and set(first) & set(second) == set(first) & set(third)
