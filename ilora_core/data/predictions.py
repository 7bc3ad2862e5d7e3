"""Scoring a file of predictions, from a run or from elsewhere."""

import json
from pathlib import Path
from statistics import fmean

from ilora_core.cli import InputError
from ilora_core.data.tables import Row, as_written, read_records, text_field
from ilora_core.scoring.metrics import score


def _answers(row: Row, place: str) -> tuple[str, ...]:
    """A row's right answers: its `answer`, which may be a list, and any list of `references`."""
    if isinstance(row.get("answer"), dict):
        return (json.dumps(as_written(row["answer"])),)
    lists = [name for name in ("answer", "references") if isinstance(row.get(name), list)]
    answers = [text_field({name: item}, name, place) for name in lists for item in row[name]]
    if not answers or ("answer" in row and "answer" not in lists):
        answers.insert(0, text_field(row, "answer", place))
    return tuple(answers)


def score_predictions(path: Path, metric: str) -> dict[str, object]:
    scores = []
    is_header = {"answer", "prediction"}.issubset
    for place, row in read_records(path, is_header, "answer and prediction"):
        given = [name for name in ("prompt", "source") if row.get(name) is not None]
        texts = {name: text_field(row, name, place) for name in given}
        answers, source = _answers(row, place), texts.get("source") or texts.get("prompt", "")
        if metric == "sari" and not source:
            raise InputError(f"{place}: sari needs the original text; add 'source' or 'prompt'")
        scores.append(score(metric, text_field(row, "prediction", place), answers, source))
    if not scores:
        raise InputError(f"{path} has no rows; add some with an answer and a prediction")
    return {"score": fmean(scores), "count": len(scores)}
