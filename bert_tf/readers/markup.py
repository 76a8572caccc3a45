"""The prose of HTML and Markdown: a paragraph for each block, without tags, scripts, menus or blocks of code."""

import codecs
import functools
import html.parser
import itertools
import re
from collections.abc import Iterable, Iterator

import markdown_it

from bert_tf import storage

_INLINE = re.compile(
    "a|abbr|b|bd[io]|big|cite|code|data|del|dfn|em|font|i|img|ins|kbd|mark|q|rb|ruby|s|samp|small|span|strong|su[bp]"
    "|time|tt|u|var|wbr"
)
_UNREAD = {"script", "style", "template", "noscript", "svg", "math", "nav", "select", "rt", "rp"}
_FRONT_MATTER = re.compile(r"\A(---|\+\+\+)[ \t]*\r?\n(?=[^\n]*[:=#]).*?\n\1[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_FENCE = re.compile(r" {0,3}(```|~~~)[^`]*$")
_CHARSET = re.compile(rb"""<(?:meta[^>]*charset|\?xml[^>]*encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_PART_CHARACTERS = 2**18  # About this much of a file is held at a time.


def declared_encoding(page: str) -> str | None:
    """The one that a page names, unless it is UTF-8: an editor that converts a page leaves the old name in it."""
    with storage.reading(page) as file:
        start = file.read(_PART_CHARACTERS)
    if not (declared := _CHARSET.search(start)) or start.decode(errors="replace")[:-1].count("\ufffd") == 0:
        return None
    try:
        name = codecs.lookup(declared[1].decode()).name
    except LookupError:
        return None
    return None if name in ("ascii", "iso8859-1", "utf-8") else name  # The first two stand for Windows-1252 on the web.


def html_paragraphs(parts: Iterable[str]) -> Iterator[str]:
    parser = _ProseParser()
    for part in parts:
        parser.feed(part)
        yield from parser.take()
    parser.close()
    yield from parser.take()


def markdown_paragraphs(lines: Iterable[str]) -> Iterator[str]:
    parts = _whole_blocks(lines)
    first = _FRONT_MATTER.sub("", next(parts))
    return html_paragraphs(map(_markdown().render, itertools.chain([first], parts)))


@functools.cache
def _markdown() -> markdown_it.MarkdownIt:
    """Indented text is more often prose than code."""
    return markdown_it.MarkdownIt().enable(["table", "strikethrough"]).disable("code")


def _whole_blocks(lines: Iterable[str]) -> Iterator[str]:
    """Parts that end at a blank line, outside a block of code."""
    held, size, is_code = list[str](), 0, False
    for line in lines:
        held.append(line)
        size, is_code = size + len(line), is_code != bool(_FENCE.match(line))
        if size > _PART_CHARACTERS and not is_code and not line.strip():
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)


class _ProseParser(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self._paragraphs, self._texts = list[str](), list[str]()
        self._unread: list[str] = []  # The open elements whose text is left out.
        self._last_opened = ""

    def take(self) -> list[str]:
        taken, self._paragraphs = self._paragraphs, []
        return taken

    def close(self) -> None:
        super().close()
        self._end_paragraph()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in _UNREAD or (self._last_opened, tag) == ("pre", "code"):
            self._unread.append(tag)
        elif not self._unread and not _INLINE.fullmatch(tag):
            self._end_paragraph()
        self._last_opened = tag

    def handle_endtag(self, tag: str) -> None:
        self._last_opened = ""
        if tag in self._unread:
            del self._unread[self._unread.index(tag) :]
        elif tag == "ruby":  # It closes an open `rt` or `rp`.
            self._unread = [name for name in self._unread if name not in ("rt", "rp")]
        elif not self._unread and not _INLINE.fullmatch(tag):
            self._end_paragraph()

    def handle_data(self, data: str) -> None:
        if not self._unread:
            self._texts.append(data)

    def _end_paragraph(self) -> None:
        if paragraph := " ".join("".join(self._texts).split()):
            self._paragraphs.append(paragraph)
        self._texts = []
