"""The usual names of columns, without case, spaces and punctuation. An earlier group outranks a later one."""

import re

PAIRS = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    ("1string", "2string"),
)
TEXT = (
    {"text"},
    {"sentence", "review", "message", "utterance", "comment", "tweet", "content", "body", "query", "question"},
    {"commenttext"},
)
LABEL = (
    {"label"},
    {"goldlabel", "labels", "category", "class", "target", "intent", "sentiment", "topic", "isduplicate", "quality"},
)
SCORE = ({"score", "similarity", "similarityscore"}, {"label"}, {"rating", "stars", "value", "target", "relevance"})
LABEL_LIST = ({"labels"}, {"label"}, {"tags", "categories", "classes", "topics", "genres"}, LABEL[1])
QUESTION = ({"question"}, {"query"})
CONTEXT = ({"context"}, {"passage", "paragraph", "document", "text"})
ANSWER = ({"answers"}, {"answer"}, {"answertext"})
ANSWER_START = ({"answerstart"},)
CHOICE_CONTEXT = ({"startphrase"}, {"context", "ctx", "premise", "prompt"}, {"question"}, {"text", "sentence"})
CHOICES = ({"choices", "endings", "options"},)
NUMBERED_CHOICE = re.compile(r"(ending|choice|option|answer)(\d+|[a-h])")
CHOICE_LABEL = ({"label"}, {"answer", "answerkey", "correct", "gold"})
WORDS = ({"tokens", "words"}, {"token", "word", "form"})
TAGS = ({"nertags"}, {"tags", "labels"}, {"tag", "label", "ner", "nertag"}, {"postags", "upos", "pos"})
SENTENCE_NUMBER = {"sentence", "sentenceid", "sentid", "sentenceidx"}
ROW_NUMBER = {"", "id", "idx", "index", "unnamed0"}

# What tells a header from a row. Names that are just as likely to be labels, such as "pos", are left out.
KNOWN = set().union(*PAIRS, *TEXT, *LABEL, *SCORE[:1], *CONTEXT[:1], *ANSWER, *CHOICES, *WORDS[:1], *TAGS[:2])
KNOWN |= CHOICE_CONTEXT[0]


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
