"""The text of a file that a user has saved."""

ENCODINGS = "UTF-8, or UTF-16 with a byte order mark"


def decode(data: bytes) -> str:
    """By the web's rule, which never guesses: UTF-8, unless a byte order mark says otherwise.

    A byte that does not fit becomes U+FFFD, so that a comment may be in any code page.
    """
    import webencodings  # only here, so that a host that reads no such file can do without it

    text: str = webencodings.decode(data, "utf-8", errors="replace")[0]
    return text
