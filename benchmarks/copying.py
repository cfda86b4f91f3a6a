"""`auto` against plain decoding when the reply repeats the prompt, with a drafter and with none."""

import sys

from benchmarks.experiment import Experiment, Inputs
from benchmarks.runner import main
from spectre.bench.data import Request, Workload
from spectre.bench.paired_runs import Cell
from spectre.bench.systems import Conditions

# Written by a model for this experiment, so that no target knows it by heart.
PARAGRAPHS = (
    "Martha keeps the ferry timetable for the island in a green notebook that smells of diesel. The first "
    "boat leaves at ten past six, unless the wind is from the north, when it waits behind the breakwater "
    "until the pilot can see the second buoy. Martha writes down every delay with its cause, and on Fridays "
    "she copies the week onto a card for the harbour office. Nobody there has ever asked for the cards, but "
    "the clerk files them in a biscuit tin beside the kettle.",
    "In the autumn the council hired a surveyor to find out why the landing stage was sinking. He spent "
    "three days with a level and a long pole, and blamed the new engines for washing the sand from under "
    "the piles. Martha disagreed, and showed him eleven years of notes on where the ropes had hung at low "
    "tide. The stage had begun to lean long before the engines came, in the winter when a farmer moved the "
    "stream to drain his lower field. The surveyor thanked Martha and changed his report.",
    "The repairs took until April and cost rather less than anyone had feared. A culvert now carries the "
    "stream under the coast road, and two oak piles stand where the rotten ones were drawn. At the opening "
    "the mayor read a speech about engineering, while Martha stood at the back and timed the afternoon "
    "boat. It was four minutes late, because a crate of hens had come open on the deck. Martha noted that "
    "too, sharpened her pencil with a bread knife, and walked home along the sea wall before the rain.",
)
TASKS = {
    "copy": "Repeat the text above exactly, word for word. Write nothing else.",
    "edit": "Repeat the text above word for word, but change the name Martha to Helen. Write nothing else.",
}
TOKENS = 300
# Plain decoding runs four times, and a whole copy takes a core over a minute.
BRIEF_TOKENS = 150


def workload(inputs: Inputs, task: str) -> Workload:
    """Each prompt starts the text at another paragraph."""
    requests = []
    is_whole = inputs.args.full or inputs.profile.on_gpu
    prompts, tokens = (len(PARAGRAPHS), TOKENS) if is_whole else (1, BRIEF_TOKENS)
    for index in range(inputs.prompt_count(prompts)):
        first = index % len(PARAGRAPHS)
        text = "\n\n".join((*PARAGRAPHS[first:], *PARAGRAPHS[:first], TASKS[task]))
        messages = [{"role": "user", "content": text}]
        requests.append(Request(f"{task}-{index}", messages, inputs.token_count(tokens)))
    return Workload(task, requests, {}, 0)


def plan(inputs: Inputs) -> list[Cell]:
    cells = []
    for task in TASKS:
        prompts = workload(inputs, task)
        cells += inputs.cells(["plain", "auto"], prompts)
        cells += inputs.cells(["auto"], prompts, conditions=Conditions(drafter="absent"))
    return cells


EXPERIMENT = Experiment("copying", "How much faster is a reply that copies or edits its prompt?", plan)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
