"""Bounds that the graph and the TFLite runner share."""

MAX_WORD_CHARACTERS = 100
# Where the output is truncated anyway, this bounds the work on a huge text. It is 512 bytes for each of 512 tokens.
MAX_READ_BYTES = 256 * 1024
MAX_QUESTION_TOKENS = 64
MAX_OVERLAP = 128  # Of two windows, in tokens.
EXCLUDED = -1e4  # The logit of a token that cannot be in an answer: far below any other, and finite in float16.
