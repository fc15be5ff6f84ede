"""The README and the pages under docs/, as a Markdown parser reads them."""

import functools
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PATHS = (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
PAGES = {path.stem: path for path in PATHS}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text("utf-8"))


def inline(page, *kinds):
    """The links, images or code spans of a page."""
    return [part for token in tokens(page) for part in token.children or () if part.type in kinds]


def blocks(page):
    found = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [Block(page, token.map[0] + 1, token.info, token.content) for token in found]


# The tutorial's blocks build on each other, and have tests of their own.
BLOCKS = [found for page in PAGES if page != "tutorial" for found in blocks(page)]


def block(page, words):
    """The one block of a page that holds these words."""
    (found,) = [block for block in BLOCKS if block.page == page and words in block.text]
    return found


def code(page):
    """All that a page sets as code."""
    spans = [span.content for span in inline(page, "code_inline")]
    return "\n".join(spans + [block.text for block in BLOCKS if block.page == page])
