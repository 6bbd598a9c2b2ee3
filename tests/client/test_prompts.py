import json
import random

import pytest

from graft.client import prompts
from graft.errors import GraftError

CHAT = [{"role": "user", "content": "é\u2028"}]


@pytest.mark.parametrize("seed", range(8))
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, seed):
    generator = random.Random(seed)
    items = [
        "one",
        {generator.choice(["prompt", "Prompt"]): "two", "id": 2},
        {"messages": [CHAT[0] | {"role": generator.choice(["user", " User"])}]},
    ]
    forms = {
        "a.TXT": (["one", "two"], ["one", "two"]),
        "a.jsonl": ([json.dumps(item, ensure_ascii=False) for item in items], ["one", "two", CHAT]),
        "a.Json": (json.dumps(items, indent=1).split("\n"), ["one", "two", CHAT]),
    }
    for name, (lines, expected) in forms.items():
        text = generator.choice(["\n", "\r\n", "\n \n", "\r"]).join([*lines, ""])
        (tmp_path / name).write_bytes(text.encode(generator.choice(["utf-8", "utf-8-sig"])))
        assert prompts.load(str(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'"one"\n\n{', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "one"}', 'line 1 must be a text, or have a "prompt"'),
        ("a.json", b'["one", [1]]', "item 2 must be"),
        ("a.json", b"// mine\n[]", "must hold a list.* begins with '/'"),
        ("a.json", b"{}", "must hold a list"),
        ("a.json", b"\n", "holds no prompt"),
        ("a.txt", b"\n\n", "holds no prompt"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GraftError, match=cause):
        prompts.load(str(tmp_path / name))


def test_the_built_in_sets_are_chats():
    assert all(
        each[0]["role"] == "user" for name in prompts.BUILT_IN for each in prompts.load(name)
    )


def test_a_messages_body_keeps_its_system_prompt(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"system": "s", "messages": CHAT}))
    assert prompts.load(str(tmp_path / "a.jsonl")) == [[{"role": "system", "content": "s"}, *CHAT]]
