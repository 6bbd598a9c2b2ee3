"""Read each format of request file, and draw a sample of the requests."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import pytest

from graft.client.prompts import json_files, records, sample
from graft.client.prompts.reader import Reader
from graft.client.prompts.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Request
from graft.errors import GraftError

USER = {"role": "user", "content": "a"}
SYSTEM = {"role": "system", "content": "s"}
PIECES = [*"ab,;\t|\"'[]{}\\é😀\u2028", " x", "\nx", "prompt."]


@pytest.fixture
def read(tmp_path):
    def run(name, content, reader=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = (reader or Reader()).requests(str(tmp_path / name))
        return [(request.path, request.body) for _, request in found]

    return run


def texts(generator, count):
    return ["".join(["w", *generator.choices(PIECES, k=n)]) for n in range(count)]


def talk(*speakers):
    return {"id": 1, "conversations": [{"from": each, "value": "a"} for each in speakers]}


@pytest.mark.parametrize(
    ("record", "path", "body"),
    [
        ({"Messages": [USER], "Top_P": 0.5}, CHAT, {"messages": [USER], "top_p": 0.5}),
        ({"prompt": [USER]}, CHAT, {"messages": [USER]}),
        ({"prompt": ["a", "b"]}, COMPLETIONS, {"prompt": ["a", "b"]}),
        ({"input": [USER], "tools": []}, RESPONSES, {"input": [USER], "tools": []}),
        ({"custom_id": "1", "url": RESPONSES, "body": {"input": "a"}}, RESPONSES, {"input": "a"}),
        ({"time": 1, "request": '{"prompt": "a"}'}, COMPLETIONS, {"prompt": "a"}),
        (
            {"url": "https://a/v1/messages?beta=1", "body": {"messages": [USER]}},
            MESSAGES,
            {"messages": [USER]},
        ),
        ({"custom_id": "1", "params": {"messages": [USER]}}, MESSAGES, {"messages": [USER]}),
        ({"system": "s", "messages": [USER], "n": 2}, CHAT, {"messages": [SYSTEM, USER], "n": 2}),
        ({"question_id": 1, "Turns": ["a", "b"], "reference": ["c"]}, CHAT, {"messages": [USER]}),
        ({"turns": [{"content": "a"}], "system": "s"}, CHAT, {"messages": [SYSTEM, USER]}),
        ({"turns": [SYSTEM, USER]}, CHAT, {"messages": [SYSTEM, USER]}),
        (talk("gpt", "Human", "gpt"), CHAT, {"messages": [USER]}),
        (
            talk("system", "human", "gpt", "human", "function_call", "human"),
            CHAT,
            {"messages": [USER | {"role": r} for r in ("system", "user", "assistant", "user")]},
        ),
    ],
)
def test_each_shape_gives_its_request(read, record, path, body):
    assert read("a.jsonl", json.dumps(record)) == [(path, body)]
    assert read("a.JSON.gz", gzip.compress(json.dumps([record]).encode())) == [(path, body)]


def parts(**part):
    return {"messages": [USER | {"content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"system": "s"}, MESSAGES),
        ({"system": [{"type": "text", "text": "s"}]}, MESSAGES),
        ({"stop_sequences": ["a"], "stop": None}, MESSAGES),
        ({"tools": [{"name": "f", "input_schema": {}}]}, MESSAGES),
        ({"tool_choice": {"type": "any"}}, MESSAGES),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, MESSAGES),
        (parts(type="tool_result", tool_use_id="1"), MESSAGES),
        (parts(type="image", source={}), MESSAGES),
        (parts(type="text", text="a"), CHAT),
        ({"system": None, "max_tokens": 5, "tool_choice": "auto"}, CHAT),
        ({"thinking": {"type": "enabled"}}, CHAT),
        ({"stop_sequences": [], "tools": [{"type": "function", "function": {}}]}, CHAT),
    ],
)
def test_its_fields_tell_a_messages_body_from_a_chat(read, fields, path):
    body = {"messages": [USER]} | fields
    assert read("a.jsonl", json.dumps(body)) == [(path, body)]


def test_it_says_once_that_later_turns_are_not_sent(read):
    for turns, notes in ((["a"], 0), (["a", "b"], 1)):
        read("a.json", json.dumps([{"turns": turns}] * 3), reader := Reader())
        assert ["only the first" in note for note in reader.notes] == [True] * notes


@pytest.mark.parametrize("depth", [100, 101, 600, 950, 990, 100_000])
def test_a_record_is_read_or_refused_by_its_depth_wherever_it_stands(read, depth):
    record = '{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    files = [("a.jsonl", record), ("a.json", f"[{record}]")]
    for name, content in [*files, ("a.jsonl", json.dumps({"body": record}))]:
        if depth == 100:
            assert read(name, content) == [(COMPLETIONS, json.loads(record))]
        else:
            with pytest.raises(GraftError, match="1 is nested over the limit of 100 levels"):
                read(name, content)


@pytest.mark.parametrize("seed", range(4))
def test_any_record_gives_a_request_or_a_cause(read, seed):
    generator = random.Random(seed)
    names = """messages prompt input turns system body params custom_id url role content type
        tools thinking tool_choice conversations from value""".split()  # noqa: SIM905

    def value(depth):
        inner = [value(depth - 1) for _ in range(generator.randint(0, 3) if depth else 0)]
        fields = dict(zip(generator.sample(names, len(inner)), inner, strict=True))
        return generator.choice([fields, fields, inner, [USER | fields], "user", MESSAGES, 1, None])

    reader, lines = Reader(skip_broken=True), [json.dumps(value(3)) for _ in range(1000)]
    assert len(read("a.jsonl", "\n".join(lines), reader)) + reader.left_out.total() == 1000


def test_what_cannot_be_replayed_is_counted(read):
    lines = [
        {"url": "/v1/embeddings", "body": {"input": "a"}},
        {"input": ["a", "b"]},
        {"input": "a", "previous_response_id": "1"},
        talk(),
        "a",
    ]
    reader = Reader(skip_broken=True)
    assert len(read("a.jsonl", "\n".join([*map(json.dumps, lines), '{"cut']), reader)) == 1
    assert list(reader.left_out.values()) == [1] * 5


@pytest.mark.parametrize("seed", range(40))
def test_a_table_reads_the_same_however_it_was_saved(read, seed):
    generator = random.Random(seed)
    choose, prompts = generator.choice, texts(generator, 12)
    names = generator.sample(["id", "note"], choose([0, 1, 2]))
    names.insert(
        index := generator.randint(0, len(names)), choose(["prompt", " Prompt ", "PROMPT"])
    )
    text = io.StringIO()
    quoting = choose([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.writer(text, delimiter=choose(",;\t"), quoting=quoting, lineterminator="\n")
    writer.writerows([*choose([[], [["Our prompts"], []]]), names])
    for prompt in prompts:
        writer.writerow([prompt if n == index else choose(PIECES) for n in range(len(names))])
        writer.writerows(choose([[], [[]], [[""] * len(names)]]))
    saved = text.getvalue().replace("\n", choose(["\n", "\r\n", "\r"]))
    found = read(choose(["a.csv", "a.TSV"]), saved.encode(choose(["utf-8", "utf-8-sig"])))
    assert found == [(COMPLETIONS, {"prompt": each}) for each in prompts]


@pytest.mark.parametrize("seed", range(20))
def test_a_list_reads_as_json_does_wherever_it_is_cut(monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(json_files, "_CHUNK", generator.randint(1, 9))
    items = [generator.choice([t, {t: [2**64, "\ud83d", None]}]) for t in texts(generator, seed)]
    text = json.dumps(items, indent=generator.choice([None, 2]), ensure_ascii=bool(seed % 2))
    assert [item for _, item in json_files.each_item(io.StringIO(text), "a")] == items
    with pytest.raises(GraftError):
        list(json_files.each_item(io.StringIO(text[: generator.randrange(len(text))]), "a"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,question\n1,a", "no column named .* 'id,question'.* --column"),
        ("a.csv", "prompt,Prompt\na,b", "more than one column"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,well, then', "line 4 .* header's 2 cells, but 3"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2 has a stray or unclosed quote"),
        ("a.txt", "id;prompt\n1;a", "looks like CSV.* --format csv"),
        ("a.txt", '\n{"prompt": "a"}', "line 2 looks like JSONL"),
        ("a.log", '\n{"prompt": "a"}', "does not say what it holds.* give --format jsonl"),
        ("a.log", 'INFO {"prompt": "a"}', "does not say what it holds.* --format text"),
        ("a.yaml", '- {"prompt": "a"}', "does not say what it holds"),
        ("prompts", "a", "does not say what it holds"),
        ("a.jsonl", '{"turns": "a"}', 'must be a text.*"turns"'),
        ("a.jsonl", '{"turns": []}', "only records with no prompt"),
        ("a.json", '["a"]\n["b"]', "must hold a list"),
        ("a.json", "[" * 100_000, "item 1 is nested over"),
        ("a.jsonl", '[\n"a"\n]', "--format json"),
        ("a.jsonl", '{"instruction": "a", "input": "b"}', "no Responses body"),
        ("a.jsonl", '{"url": "/v1/responses", "body": {"prompt": "a"}}', 'has no "input"'),
        ("a.jsonl", '{"input": ["a"]}', "only records for embeddings"),
        ("a.jsonl.gz", gzip.compress(b'"a"', mtime=0)[:-4], "cannot be unpacked"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_file_gets_its_cause(read, name, content, cause):
    with pytest.raises(GraftError, match=cause):
        read(name, content)


def test_the_options_settle_an_ambiguous_file(read):
    reader = Reader("csv", "Question")
    assert read("a.txt", "id,question\n1,a", reader) == [(COMPLETIONS, {"prompt": "a"})]
    assert reader.notes[0].endswith("only the column question is sent, and not id.")
    assert read("a.log", "prompt", Reader("text")) == [(COMPLETIONS, {"prompt": "prompt"})]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "a.csv"])
def test_a_request_over_the_limit_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_BYTES", 100)
    with pytest.raises(GraftError, match="1 is over the limit"):
        read(name, json.dumps(["a" * 200]))


def numbers(size, seed, lengths=(1,) * 100):
    drawn, total = sample.draw((("", Request.of("a" * n)) for n in lengths), size, seed)
    assert total == len(lengths)
    return [each.number for each in drawn]


def test_the_sample_is_seeded_and_even():
    assert numbers(10, 1) == numbers(30, 1)[:10] != numbers(10, 2)
    assert sorted(numbers(200, 1)) == list(range(1, 101))
    tenths = [(number - 1) // 10 for seed in range(200) for number in numbers(10, seed)]
    assert all(160 < tenths.count(tenth) < 240 for tenth in range(10))


@pytest.mark.parametrize("seed", range(5))
def test_the_limit_of_bytes_shortens_the_sample_and_favours_no_length(monkeypatch, seed):
    lengths = [1, 500] * 50
    whole = numbers(100, seed, lengths)
    monkeypatch.setattr(sample, "MAX_BYTES", 3000)
    cut = numbers(100, seed, lengths)
    assert 5 <= len(cut) < 30 and cut == whole[: len(cut)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_files, "_CHUNK", 1 << 14)
    items = ["a" * 4000] * 1000
    text = json.dumps(items) if name == "a.json" else "\n".join(map(json.dumps, items))
    (tmp_path / name).write_text(text)
    tracemalloc.start()
    _, total = sample.draw(Reader().requests(str(tmp_path / name)), 8, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1000 and peak < len(text) / 4
