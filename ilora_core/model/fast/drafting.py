"""Prompt-lookup decoding: guess the next tokens from earlier text, and check them in one step."""

from collections.abc import Sequence
from itertools import cycle, islice

from ilora_core.model.inputs import Ids


class Drafter:
    """It keeps an account of the time that its drafts save and cost, and drafts while in credit.

    Time is counted in tokens and not by a clock, so that a run repeats exactly.
    """

    def __init__(self, prompts: Sequence[Ids], limit: int, most: int, is_cpu: bool) -> None:
        """An answer has up to `limit` tokens, and a step's drafts have `most` in all."""
        self.prompts, self.limit, self.most = list(map(_as_text, prompts)), limit, most
        # Roughly how many more tokens cost as much as a step does, and as a wait for the device.
        self.step_cost, self.wait_cost = (32, 0) if is_cpu else (256, 64)
        self.credit = self.step_cost / 2

    def drafts(self, rows: Sequence[int], answers: Sequence[Ids]) -> list[list[int]]:
        """A guess at how each of these prompts' answers goes on, if checking it may pay."""
        share, drafts = self.most // len(rows), []
        if share and self.credit > 0:
            for i in rows:
                room = self.limit - len(answers[i]) - 1
                drafts.append(_draft(self.prompts[i] + _as_text(answers[i]), min(share, room)))
            if self._gain(drafts, right=sum(map(len, drafts))) > 0:
                return drafts
        return [[] for _ in rows]

    def settle(self, drafts: Sequence[Ids], steps: int, right: int) -> None:
        """Book some steps, in which `right` tokens of the drafts were kept."""
        # Plain steps earn a little, so that a new trial comes now and then, for 3% of their time.
        gain = self._gain(drafts, right) if any(drafts) else steps * self.step_cost / 32
        self.credit = min(self.credit + gain, self.step_cost)

    def _gain(self, drafts: Sequence[Ids], right: int) -> float:
        """A right token saves its row's share of a step. Each drafted one has to be read."""
        saved = right * (self.step_cost / len(drafts) + 1)
        return saved - sum(map(len, drafts)) - self.wait_cost


def _as_text(tokens: Ids) -> str:
    """A character a token, so that Python's string search finds repeats. Soft tokens have none."""
    return "".join(chr(token) for token in tokens if token >= 0)


def _draft(text: str, most: int) -> list[int]:
    """What followed the last tokens when they came before. A longer match earns a longer draft."""
    for length in (32, 16, 8, 4, 2) if most else ():
        start = text.rfind(text[-length:], 0, -1)
        if start >= 0:
            return list(map(ord, islice(cycle(text[start + length :]), min(length // 2, most))))
    return []
