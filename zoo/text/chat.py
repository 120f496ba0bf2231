"""Conversations, and RWKV's built-in ways to write one as a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from zoo.errors import ZooError
from zoo.text.tokenizer import Tokenizer

Message = Mapping[str, Any]
ROLES = ("system", "user", "assistant")
_TOOL_ROLES = ("tool", "observation")


class Prompt(NamedTuple):
    text: str
    ids: list[int]


class Switches(NamedTuple):
    """What a caller may ask of a chat format. `None` leaves it alone."""

    thinking: bool | None = None
    reasoning_effort: str | None = None
    clear_thinking: bool | None = None
    tools: Sequence[Mapping[str, Any]] | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def check(self, form: "ChatFormat") -> None:
        for name in ("thinking", "clear_thinking"):
            if getattr(self, name) not in (None, True, False):
                raise ZooError(f"{name} must be True, False or None, not {getattr(self, name)!r}.")
        if not isinstance(self.reasoning_effort, str | None):
            raise ZooError(f"reasoning_effort must be a word such as 'low', not {self.reasoning_effort!r}.")
        if not isinstance(self.tools, list | tuple | None) or not all(
            isinstance(x, Mapping) for x in self.tools or ()
        ):
            raise ZooError("tools must be a list of mappings, each a function's JSON schema.")
        for name in sorted(self.given().keys() - form.switches):
            others = f" It has: {', '.join(sorted(form.switches))}." if form.switches else ""
            raise ZooError(f"This model's chat format has no {name} switch; leave `{name}` unset.{others}")


class ChatFormat(Protocol):
    """Writes a conversation so that the model's next words are the assistant's."""

    @property
    def stops(self) -> tuple[str, ...]:
        """Strings that end a reply."""

    @property
    def switches(self) -> frozenset[str]:
        """The fields of `Switches` that it heeds."""

    def render(self, messages: Sequence[Message], tokenizer: Tokenizer, switches: Switches) -> Prompt:
        """If the assistant spoke last, it ends where that turn does."""


def checked_messages(messages: Any, *, answered: bool = False) -> list[Message]:
    """A conversation that awaits a reply, or is `answered`. A bare string is one user message."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise ZooError("A conversation is a list of one or more {'role': ..., 'content': ...} messages.")
    checked = [_checked(message, f"Message {i}") for i, message in enumerate(messages)]
    if answered and checked[-1]["role"] != "assistant":
        raise ZooError("The last turn is not the assistant's.")
    if not answered and checked[-1]["role"] not in ("user", *_TOOL_ROLES):
        raise ZooError("A conversation must end with a user message or a tool's, for the model to reply to.")
    return checked


def _checked(message: Any, label: str) -> Message:
    """With its content as one string."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        for kind in (part["type"] for part in content if part.get("type", "text") != "text"):
            raise ZooError(
                f"{label} has a part of the type {kind!r}. Image, video and audio input is not implemented."
            )
        if all(isinstance(part.get("text"), str) for part in content):
            content = "".join(part["text"] for part in content)
    elif content is None and isinstance(message, Mapping) and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ZooError(f"{label} must be a mapping with a 'role' and a string 'content'.")
    if message.get("role") not in ROLES + _TOOL_ROLES:
        raise ZooError(
            f"{label} has the role {message.get('role')!r}; it must be one of {ROLES + _TOOL_ROLES}."
        )
    return {**message, "content": content}


@dataclass(frozen=True)
class Speakers:
    """`Name: text` turns with a blank line between them."""

    name: str
    system: str
    user: str
    assistant: str
    switches: frozenset[str] = frozenset()

    @property
    def stops(self) -> tuple[str, ...]:
        """A reply may have paragraphs, so a blank line ends it only before a speaker's name."""
        return tuple(f"\n\n{getattr(self, role)}:" for role in ROLES)

    def render(self, messages: Sequence[Message], tokenizer: Tokenizer, switches: Switches) -> Prompt:
        if any(message["role"] not in ROLES or message.get("tool_calls") for message in messages):
            raise ZooError(f"The {self.name!r} chat format has no place for tool calls or their results.")
        turns = [f"{getattr(self, m['role'])}: {self.content(m)}" for m in messages]
        # G1 models expect the last `>` to be missing: their tokenizer joins it to what follows.
        opening = {None: "", True: " <think", False: " <think></think"}[switches.thinking]
        answered = messages[-1]["role"] == "assistant"
        text = "\n\n".join([*turns, f"{self.user}:" if answered else f"{self.assistant}:{opening}"])
        return Prompt(text, tokenizer.encode(text, special=False))

    def content(self, message: Message) -> str:
        """The text, without any blank line that could pass for the end of its turn."""
        text = message["content"].replace("\r\n", "\n").strip()
        speaker = f"(?=(?:{self.system}|{self.user}|{self.assistant}):)"
        return re.sub(r"(?<!\n)\n\n+" + (speaker if message["role"] == "assistant" else ""), "\n", text)


BUILT_IN = {
    form.name: form
    for form in (
        Speakers("world", "System", "User", "Assistant", frozenset({"thinking"})),
        Speakers("raven", "System", "Bob", "Alice"),
        Speakers("instruction", "Instruction", "Input", "Response"),
    )
}
