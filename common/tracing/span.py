"""The interface of a span. This base class records nothing."""

Value = str | int | float


class Span:
    """Attributes never hold a prompt, generated text or an API key."""

    def __init__(self, traceparent: str = "") -> None:
        self.traceparent = traceparent  # identifies it to its child spans, in any process

    def add_event(self, name: str, **attributes: Value) -> None:
        pass

    def set_attributes(self, **attributes: Value) -> None:
        pass

    def end(self, failure: str = "", **attributes: Value) -> None:
        pass
