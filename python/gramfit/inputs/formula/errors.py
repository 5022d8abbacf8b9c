"""The error for an invalid formula, with its position."""

from collections.abc import Iterable
from typing import NamedTuple
lazy from difflib import get_close_matches

_CONTEXT_LENGTH = 40  # characters that a message shows on each side of the position
_MAX_COMPARED_LENGTH = 200  # the comparison of two names takes quadratic time


class Location(NamedTuple):
    """An index into the text of a formula."""

    text: str
    index_in_text: int = 0

    def advance(self, count: int) -> Location:
        """Return the location `count` characters later."""
        return Location(self.text, self.index_in_text + count)

    def make_error(self, message: str) -> ValueError:
        """Return an error with `message`, the position, and the text with a caret under it."""
        index = min(self.index_in_text, len(self.text))
        start, stop = max(0, index - _CONTEXT_LENGTH), index + _CONTEXT_LENGTH
        excerpt = "".join(c if c.isprintable() else " " for c in self.text[start:stop])
        return ValueError(
            f"The formula is invalid at position {index}. {message}\n"
            f"    {excerpt}\n    {' ' * (index - start)}^"
        )


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence with the `candidates` nearest to `name`, or "" if none is near."""
    by_key = {candidate.casefold()[:_MAX_COMPARED_LENGTH]: candidate for candidate in candidates}
    matches = get_close_matches(name.casefold()[:_MAX_COMPARED_LENGTH], by_key)
    return f" Did you mean {' or '.join(repr(by_key[key]) for key in matches)}?" if matches else ""
