"""`tensorproof chat`."""


def chat() -> None:
    raise NotImplementedError
