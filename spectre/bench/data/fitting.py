"""Keeps prompts within a character limit and a model's context."""

from dataclasses import dataclass, replace

from spectre.bench.data.workload import PromptLimit, Request, user_message

# Prose runs at four or five characters a token. Text beyond this bound is never tokenized.
_MAX_CHARS_PER_TOKEN = 8
# A prompt cut to less than this has lost its question too.
_SHORTEST_CUT_CHARS = 64


def prompt_chars(request: Request) -> int:
    return sum(len(message["content"]) for message in request.messages)


def cut_middle(request: Request, chars: int) -> Request:
    """Keeps both ends of a one-message prompt, where the instruction and the question are."""
    (message,) = request.messages
    text = message["content"]
    if len(text) <= chars:
        return request
    head = chars // 2
    return replace(request, messages=user_message(text[:head] + text[len(text) - (chars - head) :]))


@dataclass(frozen=True)
class ContextFitter:
    limit: PromptLimit

    def char_bound(self, request: Request) -> int:
        """A length above which the prompt is taken not to fit, without counting its tokens."""
        return max(self._room(request), 0) * _MAX_CHARS_PER_TOKEN

    def fits(self, request: Request) -> bool:
        return self.limit.count_tokens(request.messages) <= self._room(request)

    def can_shorten_to_fit(self, request: Request) -> bool:
        return self.fits(cut_middle(request, _SHORTEST_CUT_CHARS))

    def shorten(self, request: Request) -> Request:
        """Cuts in proportion to the excess, so that a long prompt is tokenized only a few times."""
        room = self._room(request)
        while (tokens := self.limit.count_tokens(request.messages)) > room:
            chars = prompt_chars(request)
            if chars <= _SHORTEST_CUT_CHARS:
                break
            # Aiming 0.5% low avoids a tail of one-token cuts.
            request = cut_middle(request, max(int(chars * room / tokens * 0.995), _SHORTEST_CUT_CHARS))
        return request

    def _room(self, request: Request) -> int:
        return self.limit.context_tokens - (request.max_tokens or 0)
