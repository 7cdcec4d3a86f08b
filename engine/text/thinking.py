"""Follows a choice's thinking token by token, to count it and to keep it within a budget."""

from kvferry.engine.request import ThinkingSpan


class ThinkingTracker:
    """It depends on the tokens alone, so replaying them rebuilds it. A shallow copy is independent."""

    def __init__(self, span: ThinkingSpan) -> None:
        self._opener, self._closer, self._anywhere = span.opener.encode(), span.closer.encode(), span.anywhere
        self._longest = max(len(self._opener), len(self._closer))
        self._at_start = span.start == "before"
        self.tail = b""  # the last bytes, in which a marker may have begun
        self.inside = span.start == "inside"
        self.tokens = 0  # after the opener, and before the one that completes the closer

    @property
    def is_past(self) -> bool:
        """No more thinking can come."""
        return not (self.inside or self._at_start or self._anywhere)

    def add(self, spelling: bytes) -> None:
        text, was_inside = self.tail + spelling, self.inside
        if self._at_start:
            text = text.lstrip()
            self.inside = text.startswith(self._opener)
            self._at_start = not self.inside and self._opener.startswith(text)
            text = text.removeprefix(self._opener)
        while self.inside or self._anywhere:
            _, found, rest = text.partition(self._closer if self.inside else self._opener)
            if not found:
                break
            self.inside, text = not self.inside, rest
        self.tokens += was_inside and self.inside
        self.tail = text[-self._longest :]
