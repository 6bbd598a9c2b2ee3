"""Check signatures and body hashes."""

import ast
import inspect
import random

import pytest

from graft.patcher.fingerprint import fingerprint
from graft.patcher.scopes import Scope

BODY = """
def f(rows, *more, k=2):
    if rows and not more:
        total = sum(row[1:] for row in rows)
        print(f"é {total!r:>{k}} of " f'{rows}', b"", None)
    return lambda: {k: -1.5}
"""


def of(source):
    return fingerprint(Scope(ast.parse(source), "vllm/any.py"), "f")


@pytest.mark.parametrize("seed", range(3))
def test_any_signature_reads_as_python_prints_it(seed):
    generator = random.Random(seed)
    for _ in range(100):
        positional, keywords = generator.randrange(5), generator.randrange(3)
        required = generator.randint(0, positional)
        defaults = generator.choices(["=None", "=-1", "=0.5", "='a, b'", "=True"], k=8)
        words = [f"p{i}{defaults[i] * (i >= required)}" for i in range(positional)]
        if positional and generator.random() < 0.5:
            words.insert(generator.randint(1, positional), "/")
        words += generator.choice([["*args"], ["*"] * bool(keywords)])
        words += [f"k{i}{generator.choice(['', defaults[i]])}" for i in range(keywords)]
        words += generator.choice([[], ["**kwargs"]])
        source, names = f"def f({' ,  '.join(words)}): ...", {}
        exec(source, names)
        assert of(source).signature == f"function{inspect.signature(names['f'])}"


def test_the_hash_is_the_same_on_every_python():
    assert of(BODY).body() == "5b0e6d6b961c2fc4"


@pytest.mark.parametrize(
    "old, new",
    [
        ("k=2):", 'k: int = 2) -> None:\n    """Words."""  # and more\n'),
        ("rows and not more", "(\nrows\nand (not more)\n)"),
        ('b""', "b''"),
    ],
)
def test_words_and_layout_leave_the_hash_alone(old, new):
    assert old in BODY and of(BODY.replace(old, new)).body() == of(BODY).body()


@pytest.mark.parametrize(
    "old, new",
    [
        (" and ", " or "),
        ("[1:]", "[:1]"),
        ("1.5", "1.25"),
        ("!r", ""),
        ("        print", "    print"),
        ("def f", "@jit\ndef f"),
    ],
)
def test_any_change_of_logic_changes_the_hash(old, new):
    assert of(BODY.replace(old, new)).body() != of(BODY).body()
