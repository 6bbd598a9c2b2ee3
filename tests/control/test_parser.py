import random

import pytest

from graft.control.parser import override, parse, values_of
from graft.errors import GraftError
from graft.settings import Settings

FORMS = {
    "tau 0.3": {"tau": 0.3},
    "tau: 0.3": {"tau": 0.3},
    "{tau: 0.3}": {"tau": 0.3},
    "tau=.3": {"tau": 0.3},
    "live 4": {"live": 4},
    "live\t4": {"live": 4},
    "live:\xa04": {"live": 4},
    "live: 0": {"live": 0},
    "off": {"tau": 0},
    "tau: off": {"tau": 0},
    "tau 1e-2\nuncut-every 8": {"tau": 0.01, "uncut_every": 8},
    "uncut_every: 8\ntau: '1'": {"tau": 1, "uncut_every": 8},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(form):
    generator = random.Random(form)
    for _ in range(30):
        lines = [generator.choice(["", "# tau: 0.9, für später", "  "]), *form.splitlines()]
        lines[-1] += generator.choice(["", "  ", " # why"])
        lines[2:] = [generator.choice(["", "# between\n", "\n"]) + line for line in lines[2:]]
        text = "".join(generator.choice([letter, letter.upper()]) for letter in "\n".join(lines))
        text = (text + generator.choice(["", "\n", "\n\n"])).replace(
            "\n", generator.choice(["\n", "\r\n"])
        )
        assert parse(text.encode(generator.choice(["utf-8", "utf-8-sig"]))) == FORMS[form], text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is empty"),
        (b"# soon\n", "It is empty"),
        (b"tau", "tau must be a number from 0 to 1, or auto, not ''"),
        (b"tau 0.", "not '0.'"),
        (b"tau: 1.5", "not '1.5'"),
        (b"tau: nan", "not 'nan'"),
        (b"tau: 0,3", "not '0,3'"),
        (b"live -1", "live must be a whole number from 0 to 255"),
        (b"uncut_every 1", "from 2 to 1000"),
        (b"ta", "'ta' is not one of"),
        (b"tau: [0.3", "not valid YAML"),
        (b"tau: [0.3]", "a single value"),
        (b"- off", "must hold lines such as"),
        (b"\xff\x00\x01", "not UTF-8"),
        (b"[" * 4000, "not valid YAML"),
        (b"tau 0.3\nlive 4", "both tau and live"),
        (b"tau 0.3" + b" " * 4096, "over the limit of 4096 bytes"),
    ],
)
def test_a_bad_file_names_its_cause_in_one_line(content, cause):
    with pytest.raises(GraftError, match=cause) as error:
        parse(content)
    assert "\n" not in str(error.value)


def test_any_bytes_give_values_or_a_cause():
    generator = random.Random(0)
    pieces = [
        *b"tau live off 0.3 4 : { } [ ] - ? & * ! !!int | > ' \" # % --- \xff \\".split(),
        b" ",
        b"\n",
        b"\t",
    ]
    outcomes = set()
    for _ in range(3000):
        try:
            outcomes.add(
                type(parse(b"".join(generator.choices(pieces, k=generator.randint(1, 7)))))
            )
        except GraftError:
            outcomes.add(GraftError)
    assert outcomes == {dict, GraftError}


def test_a_cut_in_the_file_replaces_either_kind_at_boot():
    by_count, by_tau = Settings(trunc=0.3, live=2), Settings(trunc=0.3, uncut_every=9)
    assert values_of(override(by_count, {"tau": 0.5})) == {"tau": 0.5, "uncut_every": 4}
    assert values_of(override(by_tau, {"live": 0})) == {"live": 0}
    assert values_of(override(by_tau, {"tau": 0.0})) == {"tau": 0.0, "uncut_every": 9}


def test_a_cut_needs_truncation_at_boot():
    with pytest.raises(GraftError, match="Start the server with --trunc"):
        override(Settings(), {"tau": 0.3})


AUTO = Settings(tree="best-first", nodes="auto", max_nodes=40)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"nodes 15", (15, 40)),
        (b"\xef\xbb\xbfNodes: AUTO\r\n\r\nMax-Nodes = 9\r\n", ("auto", 9)),
        (b"nodes: 40", (40, 40)),
        (b"nodes: 0", (0, 40)),
        (b"\xef\xbb\xbfChain\r\nmax_nodes 9\r\n", ("chain", 9)),
        (b"nodes: chain", ("chain", 40)),
    ],
)
def test_nodes_are_pinned_or_capped(content, expected):
    assert tuple(values_of(override(AUTO, parse(content))).values()) == expected


@pytest.mark.parametrize(
    ("boot", "content", "cause"),
    [
        (AUTO, b"nodes 16", "one of 0, 1, 3, 7, 15, 31, 40"),
        (AUTO, b"nodes 15\nmax_nodes 7", "one of 0, 1, 3, 7."),
        (AUTO, b"max_nodes 41", "at most 40"),
        (AUTO, b"nodes some", "1 to 255, or auto"),
        (Settings(tree="star", nodes=15), b"nodes 7", "--nodes auto"),
        (Settings(tree="star", nodes=15), b"chain", "--nodes auto"),
        (AUTO, b"chain 4", "1 to 255, or auto"),
    ],
)
def test_nodes_that_have_no_graph_are_refused(boot, content, cause):
    with pytest.raises(GraftError, match=cause):
        override(boot, parse(content))
