"""Keeps the text of a model, a package or a guest from driving the terminal."""

import re

# C0 but for tab and newline, DEL, C1, and the controls that reorder what is shown.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Prose, with each control character spelt out on its own, so a stream may be cut anywhere."""
    return _CONTROLS.sub(lambda match: one_line(match[0]), text)


def one_line(value: object) -> str:
    """A name, with whatever cannot be seen spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
