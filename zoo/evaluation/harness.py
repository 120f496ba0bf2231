"""A model for `lm-eval`. Importing this registers it under the name `zoo`."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from zoo.convert.sources import Source
from zoo.decoding.chat import render_chats
from zoo.decoding.inputs import tokenizer_of
from zoo.errors import ZooError
from zoo.loading import load
from zoo.model import Model
from zoo.text.chat import Switches

_NEW_TOKENS = 256
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "top_k": -1, "length_penalty": 1}


@register_model("zoo")
class ZooLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a `Model`, or a source for `zoo.load`, which takes the other arguments.

    zoo sizes its own batches. Requests that share a context read it once.
    """

    def __init__(
        self,
        pretrained: Model | Source,
        adapter: Source | None = None,
        max_length: int | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        loading.pop("trust_remote_code", None)  # No code is ever run.
        if loading.get("device") == "cuda:0":  # lm-eval's command says so unless it is told otherwise.
            del loading["device"]
        for name in loading.keys() - inspect.signature(load).parameters.keys():
            raise ZooError(
                f"The model zoo has no argument {name!r}. It takes those of zoo.load, adapter and max_length."
            )
        if max_length is not None and not (isinstance(max_length, int) and max_length > 0):
            raise ZooError(f"max_length must be a positive whole number, not {max_length!r}.")
        if isinstance(pretrained, Model) and (
            given := [name for name, x in loading.items() if x is not None]
        ):
            raise ZooError(f"The model is loaded already, so {given[0]} cannot apply.")
        model = pretrained if isinstance(pretrained, Model) else load(pretrained, **loading)
        self.model, self._text = model if adapter is None else model.adapt(adapter), tokenizer_of(model)
        self.max_length = min(max_length or 2**31, model.config.context or 2**31)
        self._seed = 0

    @property
    def eot_token_id(self) -> int:
        return next(iter(self.model.defaults.stop_tokens), 0)

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        start = self._text.encode(dict(getattr(self.model.chat_format, "variables", ())).get("bos_token", ""))
        return start[0] if len(start) == 1 else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        return f"zoo-{self.model.fingerprint:016x}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        form = self.model.chat_format
        return getattr(form, "source", repr(form)) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is the start of the reply."""
        messages, opening = (
            (chat_history, "") if add_generation_prompt else (chat_history[:-1], chat_history[-1]["content"])
        )
        return render_chats(self.model, self.model.chat_format, [messages], Switches())[0].text + opening

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._text.encode(string)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        asked = [i for i, request in enumerate(requests) if request[2]]
        found, texts = [(0.0, True)] * len(requests), [requests[i][2] for i in asked]
        contexts = [
            (requests[i][1] or [self.prefix_token_id])[-max(self.max_length + 1 - len(ids), 1) :]
            for i, ids in zip(asked, texts, strict=True)
        ]
        for i, score in zip(asked, self.model.score(texts, context=contexts) if asked else (), strict=True):
            found[i] = float(score.logprobs.sum(dtype=float)), bool(score.likeliest.all())
            if requests[i][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[i][0], found[i])
        return found

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (i, utils.make_disjoint_window(window))
            for i, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (i, _), (total, _) in zip(
            windows,
            self._loglikelihood_tokens([(None, before, ids) for _, (before, ids) in windows]),
            strict=True,
        ):
            totals[i] += total
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike, texts = defaultdict[str, list[int]](list), [""] * len(requests)
        for i, request in enumerate(requests):
            alike[repr(request.args[1])].append(i)
        for numbers in alike.values():
            settings = self._settings(requests[numbers[0]].args[1])
            room = max(self.max_length - settings["max_new_tokens"], 1)
            prompts = [
                self.tok_encode(requests[i].args[0])[-room:] or [self.prefix_token_id] for i in numbers
            ]
            for i, result in zip(
                numbers, self.model.generate(prompts, seed=self._seed, **settings), strict=True
            ):
                texts[i] = result.text
                self.cache_hook.add_partial("generate_until", requests[i].args, result.text)
            self._seed += len(prompts)
        return texts

    def _settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """`generate`'s, from a task's. It refuses any that it does not know."""
        task = {
            name: x for name, x in normalize_gen_kwargs(given, _NEW_TOKENS).items() if x != _NEUTRAL.get(name)
        }
        greedy = {} if task.pop("do_sample", False) else {"temperature": 0}
        return (
            {"stop": list(filter(None, task.pop("until", ()))), "max_new_tokens": task.pop("max_gen_toks")}
            | task
            | greedy
        )
