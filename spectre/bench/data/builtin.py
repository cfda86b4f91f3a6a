"""The prompts used when no data set is named: a mix of text that drafts well and badly."""

from spectre.bench.data.workload import Request, user_message

_PROMPTS = {
    "explain": "Explain to a curious teenager why most coasts get two high tides a day rather than one.",
    "story": "Write a short story about a night-bus driver who finds a cello left on the back seat.",
    "python": (
        "Write a Python function that merges overlapping booking intervals, given as (start, end) pairs. "
        "Include a docstring and three examples."
    ),
    "arithmetic": (
        "A tank holds 840 litres. One pump adds 35 litres a minute while a leak drains 7. The tank starts "
        "a quarter full. How long does it take to fill? Show each step."
    ),
    "email": "Draft a polite email asking my landlord to repair a boiler that has failed three times.",
    "summary": (
        "Summarise these minutes for someone who missed the meeting.\n\nThe allotment committee met on "
        "Tuesday. The water bill has doubled since spring, and a cracked pipe by plot 14 is suspected. "
        "Ines will get two quotes for the repair. The waiting list stands at 31, so plots left untended "
        "for a full season will now be split in half and offered again. A proposal to keep bees was put "
        "off until the neighbouring school has been consulted. The seed swap moves to 9 March."
    ),
    "translate": (
        "Translate into French: The museum closes early on Thursdays, but the garden stays open until "
        "sunset. Tickets bought online can be changed up to a day before your visit."
    ),
    "sql": (
        "Given the tables loans(id, member_id, due_on, returned_on) and members(id, name), write SQL that "
        "lists the five members with the most overdue loans, and explain how it works."
    ),
    "extract": (
        "Turn this into a JSON list with name, quantity and unit price: 12 brass hinges at 1.40 each, "
        "3 oak shelves at 18.50 each, 2 tins of varnish at 9.95 each, and 40 screws at 0.05 each."
    ),
    "plan": "Plan five weekday dinners for two vegetarians with one pan and half an hour each evening.",
    "compare": "Compare heat pumps with gas boilers for an old terraced house: cost, comfort and upkeep.",
    "debug": (
        "This should give the mean of a list, but the result is wrong. Find the bugs and rewrite it.\n\n"
        "def mean(values):\n    total = 0\n    for i in range(1, len(values)):\n"
        "        total = values[i]\n    return total // len(values)"
    ),
    "proof": "Prove that n cubed minus n is divisible by six for every whole number n.",
    "roleplay": "You are a lighthouse keeper in 1890. Talk your new assistant through a stormy night.",
    "poem": "Write a four-stanza poem about a market square being set up before dawn.",
    "chinese": "请给第一次养猫的人写一份入门指南，包括饮食、卫生和看兽医三个方面。",
}
BUILT_IN = [Request(name, user_message(prompt), 256) for name, prompt in _PROMPTS.items()]
