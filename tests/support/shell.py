"""The shell commands in the documentation."""

import re
import shlex

from support import docs

_STARTS = re.compile(r"(make|pip|python|distmm|torchrun) |launch/")


def blocks():
    return [
        block
        for block in docs.blocks()
        if block.language == "sh" or (not block.language and _STARTS.match(block.text))
    ]


def commands(text):
    """Each line's words, less the variables that it sets and where its output goes."""
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"\$\(\(.*?\)\)", "0", line), comments=True)
        while words and (re.match(r"\w+=", words[0]) or words[0] == "exec"):
            del words[0]
        ends = [i for i, word in enumerate(words) if re.match(r"\||\d?>", word)]
        if words:
            yield words[: min(ends, default=None)]
