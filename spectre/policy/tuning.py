"""Every constant that the policy is tuned by, with its reason. Priors stand with their models."""

# The cost model. These are in the logarithm of a time, so 0.1 is about 10%.
FIRST_NOISE, LEAST_NOISE = 0.1, 0.02  # of one forward's time, which is then learned
NOISE_GAIN = 0.1  # of a new error in that estimate
LEVEL_DRIFT = 0.02  # A forward, as a share of the noise's variance. The level follows about the last seven.
FORGETTING = 5e-5  # Of the prior's variance, regained with each forward. Curves change far less than levels.
SURPRISE = 3.0  # Standard deviations. Less is luck, for times and for acceptance.

# The acceptance model
ACCEPTANCE_MEMORY = 0.99  # A round. The kind of text changes within a few hundred.
SURPRISE_MEMORY = 0.9  # A round. A sudden change shows within about ten.
PRIOR_DRAFTS = 8.0  # A bin passes much as the others suggest, until this many drafts show otherwise.
PLANNED_CHAINS = 512  # like the latest ones, which is enough to plan with

# The planner
REPLAN_ROUNDS = 16  # Planning costs host time, and estimates move slowly.
THRESHOLDS = 16  # Steps in the least acceptance that earns a verify. The rate is flat near the best one.
FANOUTS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 24, 32)  # Sparse where one more branch changes little.
WINDOW = 0.95  # Of a round, for a look-ahead. The rest is the target's host, before it can ask.
LOOKAHEAD_MARGIN = 1.03  # Times vary, so a look-ahead that only just fits will often be late.
BRANCH_COST, DEPTH_COST = 0.001, 0.002  # Of the rate, so that a drafter works only where that helps.
SHARED_WIDTH = 4  # A drafter's own users wait out every draft step, so they get the paper's short chains.
WORTHWHILE_GAIN = 1.05  # To start drafting. Less is within the error of the estimates.
COPY_GAIN = WORTHWHILE_GAIN**2  # A round that waits for lookup may find no match.
COPY_ROUNDS = 3  # A copy that paid and then breaks off will likely resume within so many.

# Exploration
EXPLORATION_RATE = 0.01  # of the target's time
EXPLORATION_BURST = 3.0  # Rounds. The bucket starts with so many, and holds no more.
DRAFTER_WORTH = 0.1  # A drafter's second, in the target's. It has users of its own.
GUESSES_A_PROMPT = 3  # that follow a prefill for probes, whatever the credit
PLAIN_DOUBT = 0.07  # The gain over a plain step is less certain than this only until one is timed.
PLAIN_PATIENCE = 16  # Rounds, at twice that variance. Most batch sizes soon pass.

# The baseline of the reported gain
TIMED_PLAIN_STEPS = 5  # Their mean has under half the noise of one, and more would be stale.
KEPT_PLAIN_STEPS = 24  # So a load that comes back soon need not be timed again.
AT_REST = 0.1  # A drafter that works for a smaller share of a plain step has not slowed it much.
