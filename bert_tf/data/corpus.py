"""Running text, as documents of paragraphs."""

import itertools
import re
from collections.abc import Iterator

from bert_tf.data.examples import read_examples
from bert_tf.data.records import READERS
from bert_tf.data.sources import SAMPLE_ROWS, Example, Source, TextFile

_WIKITEXT_TITLE = re.compile(r" = [^=].* = \n?")


def read_running_text(source: Source) -> Iterator[Example]:
    """The texts of a table, or the lines of any other file."""
    if source.suffix in (*READERS, ".csv", ".tsv") or source.text_column:
        return read_examples(source, labelled=False)
    return (paragraph for _, paragraph in read_paragraphs(source))


def read_paragraphs(source: Source) -> Iterator[tuple[int, Example]]:
    """Yield each line that has text, with the number of its document.

    Documents end at `</doc>` in WikiExtractor's output, before a title in WikiText, and otherwise at a blank line.
    """
    file = TextFile(source.file(), source.encoding)
    first = next(filter(str.strip, itertools.islice(file, SAMPLE_ROWS)), "")
    is_extracted, is_wikitext = first.startswith("<doc "), bool(_WIKITEXT_TITLE.fullmatch(first))
    document, above = 0, ""
    for number, (line, below) in enumerate(itertools.pairwise(itertools.chain(file, [""])), 1):
        text = line.strip()
        if is_extracted:
            document += text.startswith("<doc ")
            text = "" if text.startswith("<doc ") or text == "</doc>" else text
        elif is_wikitext:
            document += bool(_WIKITEXT_TITLE.fullmatch(line)) and not above.strip() and not below.strip()
        else:
            document += bool(text) and not above.strip()
        if text:
            yield document, Example(number, (text,))
        above = line
