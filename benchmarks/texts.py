"""Prompts that no data set has."""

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
EDIT = "Repeat the text above word for word, but change the name Martha to Helen. Write nothing else."
QUESTIONS = (
    "Describe the people in the text, and what each of them did.",
    "List the main events of the text in order.",
    "Explain why this story matters.",
    "Describe the places that the text mentions.",
    "Retell the beginning of the text in your own words.",
    "Explain what might happen next, and why.",
)
