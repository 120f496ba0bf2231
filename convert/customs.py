"""How each family's published checkpoints are to be read, beyond their weights."""

from typing import Literal, NamedTuple

from zoo.models import Config, family_of


class Customs(NamedTuple):
    """The defaults are those of `transformers`."""

    reads_generation_config: bool = True
    stops_from: Literal["files", "tokenizer", "family"] = "files"
    """`"files"` adds the ids in the config files to the tokenizer's end tokens."""
    end_tokens: tuple[str, ...] = ()
    """Beside the tokenizer's `eos_token`, where the vocabulary has them."""
    needs_template: bool = False
    has_built_in_text: bool = False
    """Whether its vocabulary size implies a tokenizer, and a chat format that needs no template."""


_CUSTOMS = {
    "rwkv": Customs(stops_from="family", has_built_in_text=True),  # Its files' stop ids are often wrong.
    "alodlm": Customs(
        reads_generation_config=False,
        stops_from="tokenizer",
        end_tokens=("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "</s>"),
        needs_template=True,
    ),
}
_CUSTOMS["rwkv-onnx"] = _CUSTOMS["rwkv"]


def customs_of(config: Config) -> Customs:
    return _CUSTOMS.get(family_of(config).name, Customs())
