"""Placeholder until the reader lands."""


def recognizes(request: object) -> bool:
    return False
