"""How a field of a wire message gets its description."""

from msgspec import Meta


def about(text: str) -> Meta:
    """A mark for `Annotated`. `unspool schema` and /openapi.json show its text."""
    return Meta(description=text)
