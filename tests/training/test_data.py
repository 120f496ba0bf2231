import json
from itertools import pairwise

import numpy as np
import pytest

import zoo
from tests.support import load
from tests.support.transformer import tiny
from zoo.text.template import ChatTemplate
from zoo.training import read_packs
from zoo.training.holding_out import parted

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Hi", "Hello", "Bye", "So long"], strict=True)
]


def examples(model, packs):
    """Each one's text, and that of its labelled tokens."""
    names = {token: name for name, token in model.tokenizer.markers.items()}

    def text(ids):
        return "".join(names.get(token) or model.tokenizer.decode([token]) for token in ids)

    return sorted((text(x.tokens), text(x.tokens[x.labelled])) for row in packs.rows for x in row)


def test_a_chat_teaches_only_the_assistants_words_and_how_to_stop():
    model = zoo.load("demo", config={"chat_format": "world"})
    assert examples(model, read_packs(model, [CHAT])) == [
        (
            "User: Hi\n\nAssistant: Hello\n\nUser: Bye\n\nAssistant: So long\n\nUser:",
            " Hello\n\nUser: So long\n\nUser:",
        )
    ]


@pytest.mark.parametrize(
    ("turn", "wanted"),
    [
        (
            "{{m.content}}<|im_end|>",
            [
                (
                    "uHi<|im_end|>aHello<|im_end|>uBye<|im_end|>aSo long<|im_end|>",
                    "Hello<|im_end|>So long<|im_end|>",
                )
            ],
        ),
        (
            "{{m.content}}",
            [("<|im_end|>HiaHello<|im_end|>ByeaSo long<|im_end|>", "Hello<|im_end|>So long<|im_end|>")],
        ),
        (
            "{{'!' if loop.last and m.role == 'assistant'}}{{m.content}}<|im_end|>",
            [
                ("uHi<|im_end|>a!Hello<|im_end|>", "!Hello<|im_end|>"),
                ("uHi<|im_end|>aHello<|im_end|>uBye<|im_end|>a!So long<|im_end|>", "!So long<|im_end|>"),
            ],
        ),
    ],
    ids=["closed", "ended by the next speaker", "rewritten"],
)
def test_so_does_a_template(turn, wanted):
    user = "u" if "im_end" in turn else "<|im_end|>"
    speaker = "{{'" + user + "' if m.role == 'user' else 'a'}}"
    source = "{% for m in messages %}" + speaker + turn + "{% endfor %}{{'a' if add_generation_prompt}}"
    model = tiny().replace(chat_format=ChatTemplate(source, (), (), None))
    assert examples(model, read_packs(model, [{"messages": CHAT}])) == wanted


def test_files_as_people_save_them_and_what_is_dropped(tmp_path):
    model = zoo.load("demo", config={"chat_format": "world"})
    lines = [
        {"text": "One\u2028é"},
        {"messages": CHAT[:2]},
        CHAT[2:],
        {"text": " "},
        CHAT[:3],
        {"prompt": "x"},
        CHAT,
        7,
    ]
    text = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "clean.jsonl").write_text(text, "utf-8")
    (tmp_path / "saved.JSONL").write_bytes(("\ufeff" + text.replace("\n", "\r\n \r\n") + "\r\n\r\n").encode())
    clean, saved = (read_packs(model, tmp_path / name, 50) for name in ("clean.jsonl", "saved.JSONL"))
    assert clean.digest() == saved.digest() and len(examples(model, clean)) == 3
    reasons = {
        7: "empty",
        9: "not the assistant's",
        11: "'prompt'",
        13: "64 tokens, and length is 50",
        15: "is not",
    }
    for dropped, (line, reason) in zip(saved.dropped, reasons.items(), strict=True):
        assert dropped.place.endswith(f"saved.JSONL, line {line}") and reason in dropped.reason


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "ab"}\n\n{"text": "c}', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", b"\n", "data set is empty"),
        ("a.jsonl", b'{"txt": "ab"}', "empty.*line 1.*'txt'"),
        ("a.txt", b'{"text": "ab"}', "looks like JSON"),
        ("a.json", b'{"text": "ab"}\n{"text": "ab"}', "line 2.*name it .jsonl"),
        ("a.txt", "text".encode("utf-16"), "as UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(zoo.ZooError, match=message):
        read_packs(load("v7-random"), tmp_path / name)


def test_a_json_list_and_the_turns_that_are_not_learnt(tmp_path):
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
    }
    records = [
        {"text": "ab cd", "messages": None},
        [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]],
        [CHAT[0], call],
        [*CHAT, CHAT[1]],
    ]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    packs = read_packs(tiny(), tmp_path / "a.json")
    (_, chat), (text, _) = examples(tiny(), packs)
    assert "So long" in chat and "Hello" not in chat and text.startswith("ab cd")
    assert "tool calls" in packs.dropped[0].reason and "two turns" in packs.dropped[1].reason


def test_every_token_is_predicted_once_in_an_epoch_or_is_held_out():
    rng = np.random.default_rng(0)
    texts = [rng.integers(256, size=n) for n in rng.integers(2, 100, size=300)]
    seen, unseen = parted(load("v7-random"), texts, 0.1, 64, packed=True, seed=0)
    order = np.concatenate([seen.order(at, 7) for at in range(0, 2 * len(seen), 7)])
    assert sorted(order[len(seen) : 2 * len(seen)]) == list(range(len(seen))) != list(order[: len(seen)])
    pairs = []
    for batch in (seen.batch(order[: len(seen)]), unseen.batch(range(len(unseen)))):
        targets, counts = map(np.asarray, batch.next_tokens())
        pairs += zip(batch.tokens[counts].tolist(), targets[counts].tolist(), strict=True)
        assert batch.labelled.mean() > 0.85
    assert sorted(pairs) == sorted(pair for ids in texts for pair in pairwise(ids))
    assert 0.05 < len(unseen) / len(seen) < 0.2
