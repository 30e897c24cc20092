"""Small pieces of wording for messages."""


def counted(number: int, noun: str) -> str:
    """Returns "1 node" or "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
