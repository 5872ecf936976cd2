"""The optimizer's step."""


def adamw() -> None:
    raise NotImplementedError
