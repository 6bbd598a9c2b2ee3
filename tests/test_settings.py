import random

import pytest

from graft.errors import GraftError
from graft.settings import Settings, variable


def test_a_flag_wins_over_the_environment():
    environ = {"GRAFT_TREE": "star", "GRAFT_NODES": "9", "GRAFT_WIDTH": ""}
    assert Settings.read({"nodes": "12", "tree": None}, environ) == Settings(tree="star", nodes=12)


@pytest.mark.parametrize("seed", range(10))
def test_letter_case_and_blanks_do_not_matter(seed):
    generator = random.Random(seed)
    clean = Settings(tree="best-first", nodes=generator.randint(1, 255), scores="drafter")
    environ = {
        variable(name): generator.choice(["", " ", "\t"])
        + "".join(generator.choice([letter, letter.upper()]) for letter in str(value))
        + generator.choice(["", " ", "\r", "\r\n"])
        for name, value in clean.given().items()
    }
    assert Settings.read(environ=environ) == clean


@pytest.mark.parametrize("text", ["0", "256", "-1", "3.5", "many", "²", "9" * 5000])
def test_a_bad_count_is_named_with_its_source_and_range(text):
    with pytest.raises(GraftError, match="GRAFT_NODES must be a whole number from 1 to 255"):
        Settings.read(environ={"GRAFT_TREE": "star", "GRAFT_NODES": text})


def test_a_bad_choice_lists_the_good_ones():
    with pytest.raises(
        GraftError, match="--tree must be auto or best-first or path or star or branches, not 'oak'"
    ):
        Settings.read({"tree": "oak"}, {})


@pytest.mark.parametrize(("name", "needs"), [("nodes", "--tree"), ("depth", "--drafter")])
def test_a_setting_that_would_do_nothing_is_refused(name, needs):
    with pytest.raises(GraftError, match=f"does nothing without {needs}"):
        Settings.read({name: "3"}, {})
