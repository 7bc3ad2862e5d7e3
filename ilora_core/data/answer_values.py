"""What an answer's field may hold: a text, turns, several references, or a JSON value."""

from ilora_core.data.tables import Row, as_written, text_field
from ilora_core.data.turns import Message, as_json, is_chat, read_turns, turn

# Objects that only wrap accepted answers: the fields with the texts, and those that may be beside.
_WRAPPERS = [
    (("text",), {"answer_start", "answer_end", "answer_id", "id"}),  # SQuAD
    (  # TriviaQA
        ("value", "aliases"),
        {"normalized_value", "normalized_aliases", "type", "matched_wiki_entity_name"}
        | {"normalized_matched_wiki_entity_name"},
    ),
]


def accepted_answers(value: object) -> list[object] | None:
    """The answers that a list or a published wrapper offers, or None if it is one value."""
    if isinstance(value, dict):
        for names, others in _WRAPPERS:
            # An object with nothing but a text may be the very answer that is wanted.
            is_wrapper = len(value) > 1 or isinstance(value.get(names[0]), list)
            if is_wrapper and set(names) <= value.keys() <= {*names, *others}:
                lists = [value[n] if isinstance(value[n], list) else [value[n]] for n in names]
                return [item for items in lists for item in items]
        return None
    if not isinstance(value, list):
        return None
    answers: list[object] = []
    for item in value:
        inner = accepted_answers(item) if isinstance(item, dict) else [item]
        if inner is None or isinstance(item, list):
            return None
        answers += inner
    return answers


def answer_turns(
    row: Row, name: str, place: str, unread: dict[str, None], is_older: bool
) -> tuple[list[Message], tuple[str, ...]]:
    """The turns that a field adds to the chat, and its references if it has several."""
    value = row.get(name)
    if not isinstance(value, list | dict):
        return [turn("assistant", text_field(row, name, place))], ()
    items = [value] if isinstance(value, dict) else value
    if is_chat(items):
        turns = read_turns(items, place, unread, is_older)
        repeats_prompt = name == "chosen" and (is_older or turns[0]["role"] in ("system", "user"))
        turns[-1]["role"] = "assistant"
        return turns[-1:] if repeats_prompt else turns, ()
    if is_older and isinstance(value, dict) and isinstance(value.get("text"), list):
        value = value["text"]
    answers = accepted_answers(value)
    if answers is None:
        return [turn("assistant", as_json(as_written(value)))], ()
    texts = [text_field({name: item}, name, place) for item in answers]
    references = tuple(dict.fromkeys(filter(str.strip, texts)))
    if not references:
        return [], ()
    return [turn("assistant", references[0])], references if len(references) > 1 else ()
