"""`tensorproof convert`."""


def convert() -> None:
    raise NotImplementedError
