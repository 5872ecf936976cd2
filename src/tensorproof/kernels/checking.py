"""Finding the op at which a value stops fitting."""


def checked() -> None:
    raise NotImplementedError
