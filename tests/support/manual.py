"""Reads the manual's pages, and runs their code."""

import contextlib
import io
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def _tokens(page):
    return MarkdownIt().enable("table").parse(text(page))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    return [token for token in _tokens(page) if token.type == "fence" and token.info == "python"]


def links(page):
    """The relative links and images, as (file, anchor)."""
    targets = [token.attrGet("href") or token.attrGet("src") for token in _inline(page)]
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    here = ROOT / page
    return [((here.parent / path).resolve() if path else here, name) for path, _, name in parts]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = _tokens(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def run(page, given):
    """Runs the blocks in order, starting from the names `given`, and returns all names.

    The comment after a `print` is what it must print.
    """
    names = {"__name__": "manual", **given}
    for block in blocks(page):
        # The blank lines make a traceback point into the page.
        code = compile("\n" * (block.map[0] + 1) + block.content, str(ROOT / page), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(code, names)
        stated = re.findall(r"^print\(.*\)  # (.*)$", block.content, re.MULTILINE)
        assert out.getvalue().splitlines() == stated, (
            f"{page}:{block.map[0] + 1} says {stated}, but prints {out.getvalue().splitlines()}"
        )
    return names
