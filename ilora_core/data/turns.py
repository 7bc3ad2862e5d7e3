"""A chat as a list of turns: read from each layout, and spelled out where no template does it."""

import contextlib
import json
from typing import Any, NamedTuple, TypeGuard

from ilora_core.cli import InputError
from ilora_core.data.examples import Example
from ilora_core.data.tables import Number, Row, as_written, text_field

# A turn as chat templates take it: a role and content, and perhaps reasoning_content, tool_calls,
# name and tool_call_id. One with a weight of 0 carries no loss.
Message = dict[str, Any]

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "ai": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
}  # fmt: skip
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_FIELDS = ("content", "value", "text", "parts")  # where a turn or a part keeps its text
_READ_FIELDS = {"role", "from", "content", "value", "tool_calls", "function_call", "weight"}
_READ_FIELDS |= {"name", "tool_call_id", *_REASONING_FIELDS}


class Chat(NamedTuple):
    messages: list[Message]  # the last is the answer
    tools: list[Any]


# Rows to turns


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def has_text(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not isinstance(value, Number) and bool(value.strip())


def parsed(value: object) -> Any:
    """The list or object in a text that holds JSON, as a table's cell may; else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def is_turns(value: object) -> TypeGuard[list[Row]]:
    """Whether this is OpenAI's or ShareGPT's list of turns."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value)


def role_of(item: Row) -> str:
    """The role of a turn as a file has it, or "" if it names none."""
    return _ROLES.get(str(item.get("role", item.get("from"))).strip().lower(), "")


def is_chat(value: object) -> TypeGuard[list[Row]]:
    """Whether these are turns, and not records with a field that happens to be `role` or `from`."""
    said = {*_CONTENT_FIELDS, "tool_calls", "function_call"}
    return is_turns(value) and any(role_of(item) and item.keys() & said for item in value)


def part_text(part: object, place: str) -> str:
    """The text of a content part: under a usual name, under its type's, or its only other text."""
    if not isinstance(part, dict):
        return text_field({"text": part}, "text", place)
    kind = part.get("type")
    names = [n for n in (str(kind), "text", *_CONTENT_FIELDS) if part.get(n) is not None]
    others = [name for name in part if name not in ("type", "id") and has_text(part[name])]
    if not names and others and (len(others) > 1 or not kind):  # it may be an image
        raise InputError(f"{place}: a part with {', '.join(others)} is no text; name it 'text'")
    name = [*names, *others, "text"][0]
    if isinstance(part.get(name), dict):  # as in {"type": "text", "text": {"value": ...}}
        return part_text(part[name], place)
    return text_field(part, name, place)


def is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS


def history_turns(value: object) -> list[Message]:
    """The turns of a history, or of Alpaca's pairs of question and answer; else none."""
    if is_turns(value):
        with contextlib.suppress(InputError):  # it is then named as unused
            return read_turns(value, "", {})
    turns = []
    for pair in value if isinstance(value, list) else []:
        if not isinstance(pair, list) or [isinstance(text, str) for text in pair] != [True, True]:
            return []
        turns += [turn("user", str(pair[0])), turn("assistant", str(pair[1]))]
    return turns


def read_turns(items: list[Row], place: str, unread: dict[str, None]) -> list[Message]:
    """The turns of a list that `is_turns`. Their other text fields are added to `unread`."""
    turns = []
    for item in items:
        speaker = text_field(item, "role" if "role" in item else "from", place).strip().lower()
        if speaker not in _ROLES:
            fix = "write system, user, assistant or tool"
            raise InputError(f"{place}: {speaker!r} is no role; {fix}")
        name = next((name for name in _CONTENT_FIELDS if name in item), "content")
        if is_text_part(item.get(name)):  # one part, with no list around it
            item = item | {name: [item[name]]}
        if len(item) == 2 and isinstance(item.get(name), str) and speaker != "function_call":
            turns.append(turn(_ROLES[speaker], text_field(item, name, place)))
        else:
            turns += _rich_turns(item, speaker, name, place)
            others = [key for key in item if key not in _READ_FIELDS and key != name]
            unread |= {key: None for key in others if has_text(item[key])}
    return turns


def _rich_turns(item: Row, speaker: str, name: str, place: str) -> list[Message]:
    """A turn with content in parts, tool calls or reasoning; before it, any tool results in it."""
    calls = _listed(item.get("tool_calls") or item.get("function_call"))
    thoughts = [item[key] for key in _REASONING_FIELDS if isinstance(item.get(key), str)][:1]
    texts, results = [], []
    if speaker == "function_call":
        calls = _listed(item.get(name))
    elif isinstance(item.get(name), list):
        for part in item[name]:
            kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
            if kind in _REASONING_FIELDS:
                thoughts.append(part_text(part, place))
            elif kind == "tool_use":
                calls.append(part)
            elif kind == "tool_result":
                results += _rich_turns(part, "tool", "content", place)
            elif kind in _TEXT_PARTS:
                texts.append(part_text(part, place))
            else:
                raise InputError(f"{place}: a part of type {kind!r} is no text; remove it")
    elif isinstance(item.get(name), dict):  # a tool's result
        texts.append(as_json(as_written(item[name])))
    elif item.get(name) is not None or not calls:
        texts.append(text_field(item, name, place))
    if results and not texts:
        return results
    message = turn(_ROLES[speaker], "\n".join(texts))
    if has_text(thoughts):
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = [_tool_call(as_written(call)) for call in calls]
    if item.get("weight") in (0, "0", "0.0"):
        message["weight"] = 0
    message |= {key: item[key] for key in ("name", "tool_call_id") if has_text(item.get(key))}
    return [*results, message]


def _listed(value: object) -> list[Any]:
    value = parsed(value)
    if isinstance(value, list):
        return list(value)
    return [value] if value else []


def _tool_call(call: object) -> dict[str, Any]:
    """A call in OpenAI's form, with its arguments as an object, which is what templates take."""
    outer: Row = call if isinstance(call, dict) else {"name": call}
    inner = outer["function"] if isinstance(outer.get("function"), dict) else outer
    given = [inner[key] for key in ("arguments", "parameters", "input") if inner.get(key)]
    function = {"name": str(inner.get("name", "")), "arguments": parsed(given[0]) if given else {}}
    identity = {"id": outer["id"]} if outer.get("id") else {}
    return identity | {"type": "function", "function": function}


# Turns to text


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_reasoning_in_text(message: Message) -> Message:
    message = dict(message)
    if reasoning := message.pop("reasoning_content", ""):
        message["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{message['content']}"
    return message


def with_calls_in_text(message: Message) -> Message:
    message = dict(message)
    calls = [as_json(call["function"]) for call in message.pop("tool_calls", [])]
    lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, lines))}


def with_tools_in_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    first, tools = chat.messages[0], f"Tools: {as_json(chat.tools)}"
    if first["role"] == "system":
        return Chat([turn("system", f"{first['content']}\n\n{tools}"), *chat.messages[1:]], [])
    return Chat([turn("system", tools), *chat.messages], [])


def spelled_out(chat: Chat) -> Chat:
    """The chat with all that it holds in the text of its turns."""
    messages = with_tools_in_text(chat).messages
    return Chat([with_reasoning_in_text(with_calls_in_text(m)) for m in messages], [])


def plain_prompt(messages: list[Message]) -> str:
    """A lone user's turn as it is, and anything longer as lines of `role: text`."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return str(messages[0]["content"])
    return role_lines(messages)


def role_lines(messages: list[Message]) -> str:
    return "".join(f"{m['role']}: {m['content']}\n" for m in messages) + "assistant:"


def example_of(chat: Chat, source: str, task: str, references: tuple[str, ...] = ()) -> Example:
    is_rich = bool(chat.tools) or max(map(len, chat.messages)) > 2
    *earlier, last = spelled_out(chat).messages if is_rich else chat.messages
    is_single = len(earlier) == 1 and earlier[0]["role"] == "user"
    turns = () if is_single else tuple((m["role"], m["content"]) for m in earlier)
    whole = as_json(chat) if is_rich else ""
    prompt, answer = plain_prompt(earlier), last["content"]
    return Example(prompt, answer, source, task, turns, references=references, chat=whole)


def chat_of(example: Example) -> Chat:
    if example.chat:
        chat = Chat(*json.loads(example.chat))
        if example.references:  # training has drawn one of them
            chat.messages[-1]["content"] = example.answer
        return chat
    earlier = [turn(role, text) for role, text in example.turns or [("user", example.prompt)]]
    return Chat([*earlier, turn("assistant", example.answer)], [])
