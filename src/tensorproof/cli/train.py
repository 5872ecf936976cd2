"""`tensorproof train`."""


def train() -> None:
    raise NotImplementedError
