"""A checkpoint's own Jinja chat template, run in a sandbox."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from zoo.errors import ZooError, explained
from zoo.text.chat import ROLES, Message, Prompt, Speakers, Switches
from zoo.text.tokenizer import Tokenizer

_GUARD = "\ufdd0"  # A noncharacter, which Unicode sets aside for a program's own use.
_VARIABLES = {"thinking": "enable_thinking"}
_FAILED = "The checkpoint's chat template failed"


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: tuple[tuple[str, str], ...]
    """Such as `bos_token`."""
    markers: tuple[tuple[str, int], ...]
    """Special tokens and their ids. They count only where the template itself writes them."""
    speakers: Speakers | None
    """For RWKV, whose templates part turns by blank lines and not by special tokens."""

    @property
    def stops(self) -> tuple[str, ...]:
        return self.speakers.stops if self.speakers else ()

    @cached_property
    def switches(self) -> frozenset[str]:
        from jinja2.meta import find_undeclared_variables

        with explained(_FAILED, Exception):
            read = find_undeclared_variables(_sandbox().parse(self.source))
        return frozenset(name for name in Switches._fields if _VARIABLES.get(name, name) in read)

    def render(self, messages: Sequence[Message], tokenizer: Tokenizer, switches: Switches) -> Prompt:
        markers = {**tokenizer.markers, **dict(self.markers)}
        marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")

        def guarded(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {guarded(key): guarded(x) for key, x in value.items()}
            if isinstance(value, list | tuple):
                return list(map(guarded, value))
            return marker.sub(lambda found: _GUARD.join(found[0]), value) if isinstance(value, str) else value

        if self.speakers:
            messages = [{**message, "content": self.speakers.content(message)} for message in messages]
        if switches.reasoning_effort is not None:
            self._check_effort(switches.reasoning_effort)
        for role in {message["role"] for message in messages} - set(ROLES):
            probe = [{**m, "content": _GUARD} if m["role"] == role else m for m in messages]
            if self._text(probe, {}) == self._text(messages, {}):
                raise ZooError(f"This chat template leaves out messages with the role {role!r}.")
        # Copies of GLM's template disagree on this default.
        text = self._text(guarded(messages), guarded({"clear_thinking": True, **switches.given()}))
        if _GUARD not in text and markers == tokenizer.markers:  # Some tokenizers treat a start specially.
            return Prompt(text, tokenizer.encode(text))
        ids = []
        for piece in marker.split(text):
            plain = piece.replace(_GUARD, "")
            ids += [markers[piece]] if piece in markers else tokenizer.encode(plain, special=False)
        return Prompt(text.replace(_GUARD, ""), ids)

    def _check_effort(self, effort: str) -> None:
        """A template takes a word that it does not know for its default."""
        asked, unknown = (
            self._text([{"role": "user", "content": "?"}], {"reasoning_effort": x})
            for x in (effort, effort + "?")
        )
        if asked == unknown and not re.search(rf"effort\W+{re.escape(effort)}\b", asked, re.IGNORECASE):
            raise ZooError(f"This chat template does not know the reasoning_effort {effort!r}.")

    def _text(self, messages: Sequence[Message], switches: Mapping[str, Any]) -> str:
        named = {_VARIABLES.get(name, name): value for name, value in switches.items()}
        with explained(_FAILED, Exception):
            return str(
                self._template.render(
                    dict(self.variables),
                    messages=messages,
                    add_generation_prompt=messages[-1]["role"] != "assistant",
                    **named,
                )
            )

    @cached_property
    def _template(self) -> Any:
        return _sandbox().from_string(self.source)


def _sandbox() -> Any:
    """With what `transformers` offers to templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def as_json(
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        text = json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
        return text.replace(json.dumps(_GUARD)[1:-1], _GUARD) if ensure_ascii else text

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    sandbox.filters["tojson"] = as_json
    return sandbox
