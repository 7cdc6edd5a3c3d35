"""The examples in the documentation, for tests to run.

tests/test_docs.py finds the calls of `example` in the tests' source, so pass it literals.
"""

import re
from functools import cache
from typing import NamedTuple

from support.launching import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]
_PARTS = re.compile(r"^#+ ([^\n]+)$|^ *(```+|~~~+) *(\S*)[^\n]*\n(.*?)^ *\2", re.M | re.S)


class Block(NamedTuple):
    page: str  # its path from docs/, or else from the root
    heading: str
    language: str
    text: str
    line: int

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def blocks():
    """The fenced blocks of all pages."""
    found = []
    for path in PAGES:
        page, text, heading = str(path.relative_to(ROOT)), path.read_text(), ""
        for part in _PARTS.finditer(text):
            heading = part[1] or heading
            if not part[1]:
                line = text.count("\n", 0, part.start()) + 1
                found.append(Block(page.removeprefix("docs/"), heading, part[3], part[4], line))
    return found


def headings(path):
    return [part[1] for part in _PARTS.finditer(path.read_text()) if part[1]]


def find(page, heading, language="python", place=0):
    found = [block for block in blocks() if block[:3] == (page, heading, language)]
    assert place < len(found), f"{page} has {len(found)} {language!r} blocks under {heading!r}"
    return found[place]


def example(page, heading, language="python", place=0):
    """The text of the block at that place among those in that language under the heading."""
    return find(page, heading, language, place).text


def run(source, **given):
    """Returns the example's variables. `given` has those that a fragment takes for granted."""
    variables = {"__name__": "__main__", **given}
    exec(source, variables)
    return variables
