"""/metrics needs no key, so it says why a file is refused without quoting it."""

import os
import random

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from graft.client.api import Metrics
from graft.client.remote import status_in
from graft.control.parser import parse, values_of
from graft.control.quoting import cause_of
from graft.engine.control_metrics import ControlCollector
from graft.engine.watcher import Watcher
from graft.errors import GraftError
from graft.settings import Settings

BOOT = Settings(tree="star", nodes="auto", max_nodes=15, trunc=0.3)


@pytest.mark.parametrize("content", ["tau AUTO", "tau 0.2", "live 3"])
def test_the_cut_can_be_read_back_from_the_metrics(tmp_path, content):
    (path := tmp_path / "control.yaml").write_text(content)
    (watcher := Watcher(path, BOOT)).poll()
    (collector := ControlCollector()).path = path
    status = status_in(Metrics([each for family in collector.collect() for each in family.samples]))
    assert status.values == values_of(watcher.settings)
    assert str(status.values[content.split()[0]]) == content.split()[1].lower()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"api_key: hunter2", "A key is not one of tau, live"),
        (b"hunter2: [", "It is not valid YAML."),
        (b"tau: *hunter2", "It is not valid YAML."),
        (b"tau: hunter2", "tau must be a number from 0 to 1, or auto."),
        (b"nodes: hunter2", "nodes must be a whole number from 1 to 255, or auto."),
        (b"live: [hunter2]", "live must have a single value."),
        (b"- hunter2", "It must hold lines such as"),
        (b"hunter2\xff", "It is not UTF-8 text."),
        (b"hunter2" * 1000, "It is over the limit"),
        (b"nodes 5 # hunter2", "nodes must be auto or one of"),
        (os.mkdir, "It is not a regular file."),
        (lambda path: path.symlink_to(path), "It cannot be read: Too many levels"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_the_cause_is_shown_without_the_files_text_or_path(tmp_path, content, cause):
    path = tmp_path / "hunter2.yaml"
    content(path) if callable(content) else path.write_bytes(content)
    Watcher(path, BOOT).poll()
    registry, collector = CollectorRegistry(), ControlCollector()
    collector.path = path
    registry.register(collector)
    served = generate_latest(registry).decode()
    assert f'error="{cause}' in served and "graft:control_ok 0" in served
    assert "hunter2" not in served and "api_key" not in served and tmp_path.name not in served


def test_no_cause_quotes_the_file_and_the_operators_message_does():
    generator, quoted = random.Random(0), 0
    pieces = [*b"zq zq zq tau live nodes : { } [ ] - ? & * ! | > ' \" % \\".split(), b" ", b"\n"]
    for _ in range(3000):
        try:
            parse(b"".join(generator.choices(pieces, k=generator.randint(1, 7))))
        except GraftError as error:
            assert cause_of(error) and "zq" not in cause_of(error)
            quoted += "zq" in str(error)
    assert quoted > 500
