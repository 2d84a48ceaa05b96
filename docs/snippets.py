"""Turns a page of the manual into the scripts that a reader would run.

A page's `python` blocks make one script. A `diff` block edits the page's first `python` block, and
starts another script with the result. A fragment takes another fence, such as `py`.
"""

import re
from collections.abc import Iterator
from pathlib import Path

FENCE = re.compile(r"^( *)```(\w*).*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def scripts(page: Path) -> Iterator[str]:
    blocks: list[str] = []
    for indent, language, text in FENCE.findall(page.read_text("utf-8")):
        code = re.sub(f"(?m)^{indent}", "", text)
        if language == "python":
            blocks.append(code)
        elif language == "diff":
            yield "\n".join(blocks)
            blocks = [edited(blocks[0], code)]
    if blocks:
        yield "\n".join(blocks)


def edited(code: str, diff: str) -> str:
    """Applies each hunk at the one place that it matches. A line of `@@` separates hunks."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        if code.count(old) != 1:
            raise ValueError(f"this hunk matches {code.count(old)} places, and needs one:\n{hunk}")
        code = code.replace(old, new)
    return code
