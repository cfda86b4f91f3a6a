"""Every constant of the target's link and diagnosis, with its reason."""

# Replies
DELAY_GAIN = 0.125  # Of a new delay in its average, as in TCP's round-trip time.
LATEST_DELAYS = 4  # These cap that average: probes are too few for it to recover soon from a slow spell.
FITTED_REPLIES = 3  # One in so many, while they hold no surprise. Look-aheads and repairs both get turns.
DEADLINE_LATENCIES, DEADLINE_JITTERS = 2, 4  # So that a healthy reply is almost never a miss.
SLACK_SECONDS = 0.003  # For waking a thread, which even the shortest step needs.
POLL_SECONDS = 0.0002  # While a look-ahead is awaited, the end of its verify is noticed this late at most.
MAX_DEADLINE_SECONDS = 2.0  # The longest that any drafter can hold up a round.
MISSES_TO_OPEN = 3  # One or two may be a stall.
REST_ROUNDS, REST_SECONDS = 32, 5.0  # Whichever ends first, since an idle target runs no rounds.
HELLO_SECONDS = 1.0  # The longest that a lost close, or a drafter's return, goes unnoticed.

# Placements
PROBED_REQUESTS = 4  # On each drafter, so that a probe is a small step at any batch.
CATCH_UP_ROWS = 32  # For one ask, in whose first step every missed token is one more row.

# Lookup
INDEXED_A_ROUND = 8192  # Tokens of prompts, so that a long one is spread over rounds and stalls none.
LEAST_COPY_GAIN = 0.1  # Tokens. A weaker draft is not worth the host's time.

# The diagnosis
STALL_RATIO = 2.0  # A round that takes this much longer than it should has stalled.
POOR_ACCEPTANCE = 0.3  # Below it no width pays, whatever else is wrong.
ENOUGH_GUESSES, ENOUGH_LATE_ROUNDS = 8, 32  # Fewer may be luck, or the wait for a first reply.
