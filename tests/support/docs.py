"""The examples in the documentation, for tests to run."""

import re

from support.launching import ROOT


def example(page, heading, language="python"):
    """The first block in that language below the heading."""
    _, section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", section, re.M | re.S)
    return next(text for kind, text in blocks if kind == language)


def run(source):
    """Returns the example's variables."""
    variables = {"__name__": "__main__"}
    exec(source, variables)
    return variables
