"""Makes up prompts for a trace that has only their lengths and the hashes of their blocks, as Mooncake's."""

import hashlib
import math

from spectre.bench.data.row import Row
from spectre.bench.data.workload import Messages, Request, Skip, user_message

TRACE = "mooncake"
MADE_UP = (
    "A trace has no text, so these prompts are made-up words with its lengths and shared prefixes. How often "
    "drafts pass depends on the text, so the accepted length and the gain are not those of its users."
)
_BLOCK_TOKENS = 512
_MOST_TOKENS = 1 << 24
_WORDS = (  # Each is one token in the common vocabularies.
    "the of and to in is was for on that with as by at from it be are this have had not but they we you all "
    "one can will time year day way man world life hand part place work week case point home water room area "
    "money story fact book eye job word side kind head house power game line end city"
)
_WORD_OF_BYTE = [f" {word}" for word in _WORDS.split()] * 4


def trace_request(row: Row) -> Request | Skip:
    length, limit = row.count("input_length", "input_tokens"), row.count("output_length", "output_tokens")
    hashes, arrival = row.optional("hash_ids") or [], row.optional("timestamp")
    if not isinstance(hashes, list) or len(hashes) > length // _BLOCK_TOKENS + 1:
        raise row.error(f"'hash_ids' should list one hash for every {_BLOCK_TOKENS} of its {length} tokens")
    if arrival is not None and not (type(arrival) in (int, float) and math.isfinite(arrival)):
        raise row.error(f"'timestamp' should be a number of milliseconds, but is {arrival!r}")
    if length > _MOST_TOKENS:
        raise row.error(f"'input_length' is {length}, more tokens than any model takes")
    if not length:
        return Skip("no tokens")
    # A table tool may have saved 7 as 7.0. What has no hash is shared with no other row.
    seeds = [str(each).removesuffix(".0") for each in hashes]
    blocks = b"".join(hashlib.shake_128(seed.encode()).digest(_BLOCK_TOKENS) for seed in seeds)[:length]
    blocks += hashlib.shake_128(f"{row.place} {arrival}".encode()).digest(length - len(blocks))
    text = "".join([_WORD_OF_BYTE[byte] for byte in blocks])
    body = {"prompt": text, "temperature": 0, "ignore_eos": True}
    return Request("", user_message(text), limit, body, None if arrival is None else arrival / 1000)


def count_tokens(messages: Messages) -> int:
    """With the two that a tokenizer may put first."""
    return messages[0]["content"].count(" ") + 2
