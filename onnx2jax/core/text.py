"""Makes text from a model file safe to print."""


def plain(text: str) -> str:
    """Escapes the control characters in `text`, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
