"""Every link in the Markdown files, and every page that a file names, leads somewhere."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# This test makes up a page, in a temporary checkout.
MADE_UP = {("tests/patcher/test_upgrade.py", "any.md")}


@pytest.fixture(scope="module")
def tracked():
    if not (ROOT / ".git").exists():
        pytest.skip("only a git checkout can list its own files")
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def prose(page):
    """The page without its code blocks, whose comments look like headings."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    found = set()
    for heading in re.findall(r"^#+ +(.*\S)", prose(page), re.M):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        first = anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", text)
    return [link for link in links if not leads_somewhere(page, link)]


def test_every_relative_link_and_anchor_exists(tracked):
    pages = [name for name in tracked if name.endswith(".md")]
    assert "README.md" in pages
    assert [(page, link) for page in pages for link in broken_links(ROOT / page)] == []


def test_every_page_that_a_file_names_exists(tracked):
    named = {
        (name, link)
        for name in tracked
        for link in re.findall(
            r"(?<![\w-])docs/([\w/-]+\.md(?:#[\w-]+)?)",
            re.sub(r"https?://\S+", "", (ROOT / name).read_text(errors="replace")),
        )
    }
    assert named
    broken = [
        (name, link)
        for name, link in sorted(named - MADE_UP)
        if not leads_somewhere(ROOT / "README.md", f"docs/{link}")
    ]
    assert broken == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# Gemma-4's `--flag`\n## Twice\n## Twice\n```sh\n# comment\n```\n"
        "[a](#gemma-4s---flag) [b](page.md#twice-1) [c](https://example.com/x.md) `d[0](e)`\n"
        "[f](#comment) [`g`](gone.md) [h](page.md#twice-2)\n"
    )
    assert broken_links(page) == ["#comment", "gone.md", "page.md#twice-2"]
