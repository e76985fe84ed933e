"""Text that comes from a model file."""


def plain(text: str) -> str:
    """With control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
