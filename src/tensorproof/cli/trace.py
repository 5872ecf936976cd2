"""`tensorproof trace`."""


def trace() -> None:
    raise NotImplementedError
