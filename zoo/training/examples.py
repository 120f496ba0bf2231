"""A record's tokens, and which of them a model is to learn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo.decoding.inputs import is_listing, token_ids, tokenizer_of
from zoo.errors import ZooError
from zoo.model import Model
from zoo.text.chat import Message, Switches, checked_messages

_MOST_REWRITTEN = 16  # A finished turn may begin otherwise than its prompt ends, as with `<think>`.


class Example(NamedTuple):
    tokens: np.ndarray
    labelled: np.ndarray


def examples_of(model: Model, record: Any, length: int) -> list[Example]:
    """Of `length` tokens at most. If the record cannot serve, it raises with the reason."""
    if isinstance(record, Mapping) and record.get("messages") is not None:
        return list(_of_chat(model, record["messages"], Switches(tools=record.get("tools")), length))
    if isinstance(record, list | tuple) and record and isinstance(record[0], Mapping):
        return list(_of_chat(model, record, Switches(), length))
    text = record.get("text") if isinstance(record, Mapping) else record
    if isinstance(text, str):
        ids = [*tokenizer_of(model).encode(text), *model.defaults.stop_tokens[:1]] if text.strip() else []
    elif is_listing(text):
        ids = token_ids(text, model.config.vocab_size, "A list of no messages")
    else:
        keys = (
            f" Its keys are {', '.join(map(repr, record))}." if isinstance(record, Mapping) and record else ""
        )
        raise ZooError(f'It is not {{"text": ...}}, {{"messages": ...}} or a list of messages.{keys}')
    if len(ids) < 2:
        raise ZooError("It is empty, or has only one token.")
    tokens = np.array(ids, np.int32)  # A piece begins with the last token of the one before, as its context.
    pieces = (tokens[at : at + length] for at in range(0, len(ids) - 1, length - 1))
    return [Example(piece, np.ones(len(piece), bool)) for piece in pieces]


def _of_chat(model: Model, given: Any, switches: Switches, length: int) -> Iterator[Example]:
    """One example, unless the format rewrites a turn once another follows it, as when it drops reasoning."""
    if (form := model.chat_format) is None:
        raise ZooError(
            "It is a chat, and the model has no chat format. Load it with config={'chat_format': 'world'}."
        )
    if not isinstance(given, list | tuple):
        raise ZooError("Its messages are not a list.")
    switches.check(form)
    messages, stops = checked_messages(given, answered=True), model.defaults.stop_tokens

    def ids(messages: Sequence[Message]) -> list[int]:
        return form.render(messages, tokenizer_of(model), switches).ids

    def turn(i: int) -> tuple[int, list[int]]:
        """Where the assistant's words begin, and all the tokens up to the one that would stop a reply."""
        prompt, whole = ids(messages[:i]), ids(messages[: i + 1])
        start = next(
            (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b),
            min(len(prompt), len(whole)),
        )
        if messages[i].get("tool_calls") and whole == ids(
            [*messages[:i], {"role": "assistant", "content": messages[i]["content"]}]
        ):
            raise ZooError("The chat template leaves out its tool calls.")
        if len(prompt) - start > _MOST_REWRITTEN:
            raise ZooError("The chat template rewrites the prompt once it is answered.")
        is_open = not set(stops) & set(whole[start:]) and not tokenizer_of(model).decode(
            whole[start:]
        ).endswith(form.stops)
        if is_open and stops:  # GLM's turns end only with the next speaker's token.
            following = messages[i + 1 : i + 2] or [
                {"role": "tool" if messages[i].get("tool_calls") else "user", "content": "?"}
            ]
            whole.append(
                next((x for x in ids([*messages[: i + 1], *following])[:start:-1] if x in stops), stops[0])
            )
        if len(whole) > length:
            raise ZooError(f"It has {len(whole)} tokens, and length is {length}.")
        return start, whole

    found: list[Example] = []
    for i in range(len(messages) - 1, 0, -1):
        if messages[i]["role"] == "assistant" and messages[i].get("weight") != 0:
            if messages[i - 1]["role"] == "assistant":
                raise ZooError("The assistant has two turns in a row.")
            start, whole = turn(i)
            if not found or found[-1].tokens[: len(whole)].tolist() != whole:
                found.append(Example(np.array(whole, np.int32), np.zeros(len(whole), bool)))
            found[-1].labelled[start : len(whole)] = True
    if not found:
        raise ZooError("It has no reply to learn.")
    yield from found
