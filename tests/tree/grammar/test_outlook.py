import json
import math

import pytest
import xgrammar

from graft.experimental.tree.grammar.outlook import Outlook
from scripts.lib.agent import CALL, TICKET

BYTES = xgrammar.TokenizerInfo(
    [bytes([n]) for n in range(1, 256)] + [b"</s>"], stop_token_ids=[255]
)
EURO = {"type": "object", "properties": {"a€b": {"type": "null"}}, "required": ["a€b"]}


def stretches(matcher, deadline=math.inf):
    return Outlook(BYTES.decoded_vocab, 8).stretches(matcher, deadline)


def after(grammar, text):
    compiler = xgrammar.GrammarCompiler(BYTES)
    is_regex = isinstance(grammar, str)
    compiled = (
        compiler.compile_regex(grammar)
        if is_regex
        else compiler.compile_json_schema(json.dumps(grammar))
    )
    matcher = xgrammar.GrammarMatcher(compiled)
    assert all(matcher.accept_token(byte - 1) for byte in text)
    return matcher


@pytest.mark.parametrize(
    ("grammar", "text", "expected"),
    [
        (
            TICKET,
            b"",
            [
                '{"customer_name": "',
                '", "order_number": ',
                ', "problem_summary": "',
                '", "priority": "',
            ],
        ),
        (
            TICKET,
            b'{\n "customer_name": "A", "order_number": 1',
            [', "problem_summary": "', '", "priority": "'],
        ),
        (CALL, b"", ['{"name": "']),  # two ways on
        (
            CALL,
            b'{"name": "f',
            ['ind_order", "arguments": {"customer_name": "', '", "order_number": ', "}}"],
        ),
        ("yes, (sir|madam)", b"y", ["es, "]),
        (".*", b"free", []),
    ],
)
def test_it_reads_past_free_values_and_stops_at_a_choice(grammar, text, expected):
    matcher = after(grammar, text)
    forced = matcher.find_jump_forward_string()
    assert stretches(matcher) == expected
    assert matcher.find_jump_forward_string() == forced


def test_a_token_may_end_inside_a_forced_character():
    assert stretches(after(EURO, '{"a€'.encode()[:-1]))[0] == 'b": '
    assert stretches(after(EURO, '{"a€'.encode()))[0] == 'b": '


def test_it_stops_in_time_and_leaves_the_matcher_as_it_was():
    matcher = after("ab{5000000}", b"")
    assert stretches(matcher, deadline=0) == []
    assert stretches(matcher) == stretches(matcher) == ["a" + 79 * "b"]
