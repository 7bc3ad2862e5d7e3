from support import read_lines, results, script, write_rows


def test_seq_learns_a_task_then_forgets_it_and_replay_keeps_it(tiny_model, tmp_path):
    for task, answer in {"a": "yes", "b": "no"}.items():
        rows = [{"prompt": f"{n} {task * 4}", "answer": answer} for n in range(20)]
        write_rows(tmp_path / "data" / task / "train.jsonl", rows[:16])
        write_rows(tmp_path / "data" / task / "test.jsonl", rows[16:])
    flags = ["--model", str(tiny_model), "--data", str(tmp_path / "data"), "--epochs", "30"]
    script("seq").main([*flags, "--lr", "0.01", "--out", str(tmp_path / "seq")])
    script("er").main(
        [*flags, "--lr", "0.01", "--memory-fraction", "0.5", "--out", str(tmp_path / "er")]
    )
    assert results(tmp_path / "seq")["R"] == [[100, 0], [0, 100]]
    assert results(tmp_path / "er")["R"][-1] == [100, 100]
    # The pad token is end-of-text in this model, and still the predictions end.
    rows = read_lines(tmp_path / "seq/predictions/2-b.jsonl")
    assert [row["prediction"] for row in rows] == ["no"] * 4
