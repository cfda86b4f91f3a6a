"""What a server says goes to the terminal as text."""


def printable(text: object) -> str:
    """One line, with whatever a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
