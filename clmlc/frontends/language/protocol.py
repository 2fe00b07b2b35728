"""The names by which a runtime drives a compiled language model. `runtime/src/language.c` has
them too, and files keep them, so they never change."""

DECODE, SAMPLE, PREFILL, SCORE = ENTRIES = ("decode", "sample", "prefill", "score")

TOKEN, POSITION = "token", "position"
"""int32 state. A step feeds the token at that position, and leaves the next of both."""
NEXT = "next"
"""A step's output: the token that it chose."""
NO_TOKEN = -1
"""What a step chooses from logits that hold a NaN, or nothing but minus infinity."""
TEMPERATURE, TOP_K, TOP_P, SEED = "temperature", "top_k", "top_p", "seed"
"""The state that `sample` reads."""
TOKENS, START = "tokens", "start"
"""The inputs of `prefill`: a chunk, and the position of its first token."""
FIRST_ROW, LOGITS = "first_row", "logits"
"""`score` gives the logits of some tokens of the last chunk, from that one on."""

FACTS = "language_model"
"""An attachment of little-endian int32: the context, the vocabulary, and then the stop tokens."""
TOKENIZER = "tokenizer.json"
"""An attachment in the format of the `tokenizers` package."""
TEMPLATE, SPECIAL_TOKENS = "chat_template.jinja", "tokenizer_config.json"
"""Attachments: the chat template, and the text of the tokens that it names, such as `bos_token`."""
TURN_MARKERS = "turn_markers"
"""An attachment with what the chat template writes around messages, for apps with no Jinja."""
