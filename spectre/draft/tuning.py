"""Every constant that tunes the drafter."""

# A live target sends a Hello every second, unless one forward keeps it busy for longer.
SILENCE_SECONDS = 120.0
# The server's own requests wait out a turn, so it starts on no further message after this much reading.
READ_SECONDS = 0.005
# Unread messages may take this much memory. Each counts as at least LEAST_BYTES, to bound their number too.
PEER_BYTES = 32 * 2**20
TOTAL_BYTES = 256 * 2**20
LEAST_BYTES = 8 * 2**10
# Targets choose drafters by their local load, which should not swing with every request.
LOAD_MEMORY_SECONDS = 15.0

# Sequences may take this share of the server's rows, which leaves some for its own requests.
ROW_SHARE = 0.75
# Each allocation costs host time, so slots come in blocks, and ahead of need while the share is half empty.
BLOCK_TOKENS = 32
GENEROUS_TOKENS = 96
# Up to this many tokens without KV run as decode rows. A longer gap is a prefill, which nobody awaits.
CATCH_UP_TOKENS = 40
# A recurrent model takes them a step each, so it prefills any more than this.
CATCH_UP_STEPS = 3
# Copies of its state for each sequence: one for every outcome of a verify and a look-ahead at width 4.
STATE_COPIES = 8

# Running sequences go before prompts, but not for ever.
STEPS_BETWEEN_CHUNKS = 8
# A chunk cannot be interrupted, so it is sized to hold others up for about CHUNK_STEPS draft steps. But it
# may always take CHUNK_SECONDS, a fixed cost that no smaller chunk avoids, and more while nobody drafts yet.
CHUNK_STEPS = 4
CHUNK_SECONDS = 0.025
LONE_CHUNK_SECONDS = 0.25
# Its tokens start low, as the device's speed is unknown. It shrinks only if over by a whole growth.
SMALLEST_CHUNK, FIRST_CHUNK, LARGEST_CHUNK = 32, 64, 4096
CHUNK_GROWTH, CHUNK_SHRINKAGE = 1.5, 0.75
# A token's pass through the weights takes about as long as its attention to this many others.
WEIGHTS_AS_CONTEXT = 1024
# A step's weight in the mean step time: low, so that one slow step moves the chunk only a little.
STEP_WEIGHT = 0.25
# While targets are served, the server's own prefills are cut likewise, but never to less time than this.
LOCAL_CHUNK_SECONDS = 0.1

# Drafts with priority leave local batches that take this many lone steps' time, and come back at the second.
SLOWEST_MIX, RESUMED_MIX = 2.0, 1.5
# Noise only adds time, so the quickest of the last few batches stands for them all.
TIMED_BATCHES = 3
# After so many mixed batches, each side runs one forward alone to be timed: too seldom to show in a p99.
MIXES_BETWEEN_TIMINGS = 256
# Tokens are nearly free while they make one of the server's own decode steps at most this much longer.
FREE_STRETCH = 0.15
# So many always count as free. A step is bound by its weights up to there on any device.
LEAST_FREE_TOKENS = 4
# Prompts are mixed in if all of them, or two chunks' worth, take at most PROMPT_STEPS so. Each such token
# reads its whole context, so they are few.
PROMPT_STEPS, MOST_PROMPT_TOKENS = 32, 32

# A node keeps this many guesses. The rest are too unlikely to be worth a row.
TOP_TOKENS = 8
# A target agrees with a draft more often than the drafter's probability p says: CEILING * p**CONFIDENCE.
CONFIDENCE, CEILING = 0.6, 0.98
# In 255ths, the chances of a node's guesses while its step is still running.
TYPICAL_CHANCES = (190, 26, 10, 6, 4, 3, 2, 2)
# Of a token under test that was none of the guesses. The target has a reason for it, such as a copy.
FOREIGN_CHANCE = 0.7
# A node that is less likely to be reached is not worth the drafter's time, however idle that is.
LEAST_REACH = 0.003
# Cells are taken for this many steps at a time, and up to a number that the largest look-ahead stays below.
STEPS_OF_CELLS, MOST_CELLS = 4, 8192
# Off the trunk: a draft under test, and a look-ahead past it.
LONGEST_BRANCH = 32
