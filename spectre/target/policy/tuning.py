"""Every constant that the target's policy is tuned by, with its reason."""

# Acceptance
ACCEPTANCE_PRIOR = 0.6  # Hopeful, so that a new drafter is tried. It weighs one draft.
LATER_WEIGHT = 8.0  # Later drafts pass much as first ones do, until this many show otherwise.
ACCEPTANCE_MEMORY = 0.99  # A round. The kind of text changes within a few hundred.
PROBE_EVIDENCE = 64  # About what probes alone keep up, so that they can outweigh a large batch's past.
SPREAD_PRIOR, SPREAD_LEAST, SPREAD_MOST = 0.6, 0.1, 1.2  # Misses fall as fanout ** -spread, never to none.
SPREAD_GAIN, SPREAD_MOST_GAIN = 0.02, 0.3  # A look-ahead and a round, so that no one batch decides it.

# A drafter's stated chances
CHANCE_BANDS = (1, 38, 64, 90, 115, 140, 166, 192, 217, 236, 248)  # In 255ths. Most drafts are near the top.
CHANCE_POWER, MOST_CHANCE = 0.6, 0.98  # A target agrees with a draft more often than its drafter expects.
BAND_WEIGHT = 8.0  # A band passes much as the others suggest, until this many drafts show otherwise.
REMEMBERED_CHANCES, REMEMBERED_ROUNDS = 256, 8  # Whichever is more, so that no lucky round changes the plan.
PLANNED_CHAINS = 512  # About so many of those are sampled, which is enough to plan with.

# Ragged verifies
BARS = 16  # Steps in the least chance that earns a row. The rate is flat near the best one.
RUNG_STEP = 1.15  # The first rung's rows over a plain step's, at least. A nearer one would show only noise.
RUNG_TRIAL_PERIOD = 8  # Rounds. A neighbouring rung's rows hold real drafts, so a trial wastes little.
RESUMING_GAIN = 1.05  # Over plain decoding, to start drafting. The drafter must first catch up.
REPAIR_SHARES = 8  # Steps in the share rolled back, for which a plan decides on a repair once.
RUNG_DOUBT = 0.7  # A rung whose first runs were this far from the hope for it may have stalled.
DEPTH_COST = 0.003  # Of the rate a token, so that chains are no longer than helps.
COPY_CHANCE = 0.85  # Of a copied token that is worth a row.
DOUBT_PERIOD = 512  # Rounds. A cost that was learned in a slow spell must not rule its rows out for good.
DOUBT_BATCH = 16  # That period is for so many requests: a drafter must catch up on each of them.

# Forward times
SETTLED_SAMPLES = 3  # The first runs of a shape pay for warm-up.
YOUNG_SAMPLES = 12  # The least of a shape's first runs is too low. By now that has been averaged out.
CLEARLY_FASTER = 0.7  # Noise only adds time, so a few runs this far below the estimate end a slow spell.
CLEARLY_SLOWER = 1.2  # A run this far above its estimate may be part of a slow spell.
ODD_RATIO = 2.0  # A time further than this from its estimate is a stall. A few in a row are a slow spell.
COST_GAIN, SCALE_GAIN = 0.2, 0.1  # Of a surprise. After a change of shape, the shape is likelier at fault.
GROWTH_PRIOR, GROWTH_LEAST = 0.15, 0.05  # Of cost in rows. Hopeful, so that a larger shape gets tried.
DELAY_GAIN = 0.125  # Of a new delay in its average, as in TCP's round-trip time.
LATEST_DELAYS = 4  # These cap that average: probes are too few for it to recover soon from a slow spell.
PROBES_TO_FORGET = 128  # Probes are small, so what a large step once cost could rule it out for good.

# Contexts of a verify
SHORT_CONTEXT, LITTLE_KV = 512, 4096  # Tokens a request, and in all. Below either, reading KV costs little.
BAND_MARGIN = 0.25  # Of a doubling, so that a batch near the edge of its band does not go back and forth.

# Plans
REPLAN_ROUNDS = 8  # Planning costs host time, and estimates move slowly.
SURVEY_ROUNDS = 16  # Contexts grow even while no request comes or goes.
FANOUTS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 24, 32)  # Sparse where one more branch changes little.
FANOUT_STEP = 0.75  # A few such steps fit a look-ahead behind a narrower verify.
LOOKAHEAD_MARGIN = 1.05  # Times vary, so a look-ahead that only just fits will often be late.
STICKINESS = 1.02  # A new width must beat the present one by this much, or noise would flip them.
LEAST_GAIN = 1.01  # Over plain decoding, to go on drafting. Less is not worth a drafter's work.
BRANCH_COST = 0.001  # Of the rate a branch, so that idle capacity is spent only where it helps.
SHARED_WIDTH = 4  # A drafter's own users wait out every draft step, so they get the paper's short chains.

# Probes of acceptance at width 1, and trials of other widths
PROBE_ROUNDS, PROBE_PERIOD = 6, 32  # In bursts, so that the other rounds keep their overlap.
PROBE_BUDGET = 0.01  # Of plain decoding's time, for the overlap that probes give up.
PUT_OFF_EVIDENCE = 8  # Guesses that outlast a long pause between bursts, or the hopeful prior would return.
PROBED_REQUESTS = 4  # On each drafter, so that a probe is a small step at any batch.
CATCH_UP_ROWS = 32  # For one ask, in whose first step every missed token is one more row.
TRIAL_PERIOD, SETTLED_TURNS = 16, 8  # In rounds and periods: a width that is known well needs few trials.
TRIAL_REACH = 0.9  # A rival further below the plan's rate is not there by an error of measurement.
TRIAL_BUDGET = 0.005  # Of all rounds, so that trials cost less than noise does.

# Plain steps, which a gain is measured against
PLAIN_PATIENCE = (4, 32, 128)  # Wide rounds at the first, second and any later batch size. Most soon pass.
PLAIN_PERIOD = 512  # Wide rounds. A step also costs the look-aheads around it, up to two rounds in all.
PLAIN_DOUBT = 0.9  # Noise only adds time, so one step this far below the estimate replaces it.

# Drafts from a request's own text
INDEXED_A_ROUND = 8192  # Tokens of prompts, so that a long one is spread over rounds and stalls none.
WORTH_A_WAIT = 1.1  # Waiting for the last round's tokens exposes the host's work, and may find no match.
LEAST_COPY_GAIN = 0.1  # Tokens. A weaker draft is not worth the host's time.
ALERT_GAIN, ALERT_ROUNDS = 2, 3  # After such tokens a request, a copy that breaks off will likely resume.

# What a drafter sees
LONG_CONTEXT = 2048  # Below it a draft step is bound by the weights, and compression saves nothing.
AUTOMATIC_KEEP = 0.1  # Of a long prompt. A milder cut would not repay its prefill.
SHORTEST_CUT = 128  # Tokens. A shorter view loses acceptance and saves no time.
CUT_TO = 0.75  # Of a full drafter's room, so that the next cut is far off.
WINDOW_ROUNDS = 32  # Enough for a score to outweigh the luck of single rounds.
CRITICAL_HEADROOM = 1.15  # Compression risks acceptance, so free drafts must promise this much more.
COMPRESSION_MARGIN = 1.02  # On a tie the whole context is the safer choice.
FIRST_HOLD_WINDOWS = 8  # After compression fails. Each try costs two prefills, so the pause doubles.

# Drafters
LOAD_WEIGHT = 2  # A drafter's other work delays our steps, and its queue delays them again.
RETRY_ROUNDS = 32  # Between asking a full drafter for room, which costs it its branches.
HELLO_SECONDS = 1.0  # The longest that a lost close, or a drafter's return, goes unnoticed.
DEADLINE_LATENCIES, DEADLINE_JITTERS = 2, 4  # So that a healthy reply is almost never a miss.
SLACK_SECONDS = 0.003  # For waking a thread, which even the shortest step needs.
MAX_DEADLINE_SECONDS = 2.0  # The longest that any drafter can hold up a round.
MISSES_TO_OPEN = 3  # One or two may be a stall.
REST_ROUNDS, REST_SECONDS = 32, 5.0  # Whichever ends first, since an idle target runs no rounds.

# The diagnosis
WORTHWHILE_GAIN = 1.05  # Less is within the error of the estimates.
POOR_ACCEPTANCE = 0.3  # Below it no width pays, whatever else is wrong.
ENOUGH_GUESSES, ENOUGH_LATE_ROUNDS = 8, 32  # Fewer may be luck, or the wait for a first reply.
