"""The usual names of columns, without case, spaces and punctuation. An earlier group outranks a later one."""

import re

Names = tuple[set[str], ...]

# Columns of these names are a pair, whatever they hold.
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
# One of each is a pair if they hold running text.
FIRST_TEXTS = {"question", "query", "prompt", "claim", "statement", "title", "headline", "subject", "context"}
SECOND_TEXTS = {"passage", "paragraph", "context", "document", "answer", "response", "reply", "evidence", "article"}
SECOND_TEXTS |= {"abstract", "description", "articlebody", "text", "body", "content", "review", "message"}
TWIN_ENDINGS = (("1", "2"), ("a", "b"), ("left", "right"), ("one", "two"))

LABEL = (
    {"accept", "cats"},  # Prodigy's and spaCy's.
    {"label"},
    {"goldlabel", "labels", "category", "class", "target", "intent", "sentiment", "topic", "isduplicate", "quality"},
)
SCORE = ({"score", "similarity", "similarityscore"}, {"label"}, {"rating", "stars", "value", "target", "relevance"})
LABEL_LIST = (LABEL[0], {"labels"}, {"label"}, {"tags", "categories", "classes", "topics", "genres"}, LABEL[2])
ANY_LABEL = (*LABEL, SCORE[0], *LABEL_LIST)
RETRIEVAL = {"query": ({"query"}, {"anchor", "question"}), "positive": ({"positive"},), "negative": ({"negative"},)}
QUESTION = ({"question"}, {"query"})
CONTEXT = ({"context"}, {"passage", "paragraph", "document", "text"})
ANSWER = ({"answers"}, {"answer"}, {"answertext"})
ANSWER_START = ({"answerstart"},)
CHOICE_CONTEXT = (
    {"startphrase"},
    {"context", "ctx", "premise", "prompt"},
    {"passage", "article", "paragraph", "story"},
    {"question"},
    {"text", "sentence"},
)
CHOICES = ({"choices", "endings", "options"},)
NUMBERED_CHOICE = re.compile(r"(ending|choice|option|answer)(\d+|[a-h])")
CHOICE_LABEL = ({"label"}, {"answer", "answerkey", "correct", "gold"})
WORDS = ({"tokens", "words"}, {"token", "word", "form"})
TAGS = ({"nertags"}, {"tags", "labels"}, {"tag", "label", "ner", "nertag", "entity"}, {"postags", "upos", "pos"})
SPANS = ({"entities"}, {"spans"}, {"ents"}, {"label"}, {"labels"}, {"annotations"}, {"ner"})
SENTENCE_NUMBER = re.compile(r"(sent|sentence|seq|sequence|utterance|doc|document)?(id|idx|index|no|nr|num|number)?")
ID = ({"id"}, {"index"}, {"idx"}, {"uid", "guid", "uuid"})
ID_ENDING = re.compile(r".*([\W_][iI][dD]|[a-z]I[dD])")  # Of a title, as in ticket_id or pairID.
ROW_NUMBER = {"", "id", "idx", "index", "unnamed0"}
# What annotation tools and pandas add to each row.
BOOKKEEPING = {"annotator", "annotationid", "leadtime", "createdat", "updatedat", "meta", "metadata", "indexlevel0"}
BOOKKEEPING |= {"inputhash", "taskhash", "viewid", "sessionid", "annotatorid", "timestamp", "annotationstatus"}

# What tells a header from a row. Names that are just as likely to be labels, such as "pos", are left out.
KNOWN = set[str]().union(*PAIRS, *TEXT, *LABEL[1:], *SCORE[:1], *CONTEXT[:1], *ANSWER, *CHOICES, *WORDS[:1], *TAGS[:2])
KNOWN |= CHOICE_CONTEXT[0] | ID[0] | {"query", "anchor"}


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
