"""Finds the ends of sentences. Pretraining only needs likely places to cut a text, so a rule is enough."""

import re

_ABBREVIATIONS = (r"[A-Z]", r"[A-Za-z]\.[A-Za-z]", r"(?:Mr|Ms|Dr|St|Jr|Sr|Mt|No|vs)", r"(?:Mrs|Inc|Ltd|Fig)", "Prof")
# It starts with a set of characters, which lets the search skip all others quickly.
_END = re.compile(
    r"[.!?।؟。！？]"
    + "".join(rf"(?<!\b{abbreviation}\.)" for abbreviation in _ABBREVIATIONS)
    + r"""(?:(?<=[。！？])[”’」』）]*|["'”’)\]]*\s+)"""
)


def split_sentences(paragraph: str) -> list[str]:
    """The parts join up to the paragraph."""
    ends = [match.end() for match in _END.finditer(paragraph)]
    return [paragraph[start:end] for start, end in zip([0, *ends], [*ends, len(paragraph)], strict=True) if end > start]
