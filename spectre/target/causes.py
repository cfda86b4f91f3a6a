"""What can keep speculation from helping. These are the values of the status's `diagnosis`."""

HELPING = "helping"
UNMEASURED = "not measured"
OFF = "speculation off"
NO_DRAFTER = "no drafter"
LOW_ACCEPTANCE = "low acceptance"
FEW_COPIES = "little to copy"
TOO_SLOW = "drafter too slow"
PREFILLING = "drafter prefilling"
BATCH_TOO_LARGE = "batch too large"
VERIFY_TOO_COSTLY = "verify too costly"
UNDRAFTED = "undrafted: "  # and then a request's skip reason, or one of these two
DRAFTER_FULL = "drafter_full"
OVER_MAX_BATCH_SIZE = "max_batch_size"

# The others are requests' skip reasons, and the states in which a drafter refuses a target.
COMMON = (
    *(HELPING, UNMEASURED, OFF, NO_DRAFTER, LOW_ACCEPTANCE, TOO_SLOW, PREFILLING, BATCH_TOO_LARGE),
    *(VERIFY_TOO_COSTLY, FEW_COPIES, UNDRAFTED + DRAFTER_FULL, UNDRAFTED + OVER_MAX_BATCH_SIZE),
)
# Why a drafter's breaker may be open.
WHILE_RESTING = (TOO_SLOW, PREFILLING, UNMEASURED)
