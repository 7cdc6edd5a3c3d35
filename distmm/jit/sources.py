"""A header from outside the tree, as one text: what is compiled is then what the cache keys on."""

import hashlib
import re
from pathlib import Path

from distmm.jit.build import include_directory

# Comments and strings come first, so that a directive inside one is passed over.
_DIRECTIVE = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"'
    r'|^[ \t]*#[ \t]*(?:(?P<once>pragma[ \t]+once)|include\b[ \t]*(?P<name>"[^"\n]*"|<[^>\n]*>|))',
    re.MULTILINE | re.DOTALL,
)


def flatten(header: Path, _open: tuple[Path, ...] = ()) -> str:
    """Its text, with each file that it includes in place. Only csrc/ stays included by name."""
    text = header.read_text(encoding="utf-8-sig", errors="replace")
    quoted = str(header).replace("\\", "\\\\").replace('"', '\\"')
    once = False

    def expand(found: re.Match[str]) -> str:
        nonlocal once
        if found["once"]:
            once = True
            return ""
        if found["name"] is None:
            return found[0]
        name = found["name"][1:-1]
        beside = (header.parent / name).resolve()
        if beside.is_file() and not beside.is_relative_to(include_directory()):
            inner = "" if beside in (*_open, header) else flatten(beside, (*_open, header))
            line = text.count("\n", 0, found.start()) + 1
            return f'{inner}\n#line {line} "{quoted}"\n'
        if (include_directory() / name).is_file():
            return found[0]
        # An error only if the preprocessor gets there.
        return f"#error {name or 'what a macro names'} is neither beside this header nor in distmm "

    body = f'#line 1 "{quoted}"\n{_DIRECTIVE.sub(expand, text)}\n'
    guard = f"DISTMM_ONCE_{hashlib.sha256(bytes(header)).hexdigest()[:16]}"
    return f"#ifndef {guard}\n#define {guard}\n{body}#endif\n" if once else body


def without_paths(flat: str) -> str:
    """What `flatten` gave, less all that depends on where the files are."""
    return re.sub(r'^#line \d+ ".*"$|DISTMM_ONCE_\w+', "", flat, flags=re.MULTILINE)
