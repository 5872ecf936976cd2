"""Gradients."""


def value_and_grad() -> None:
    raise NotImplementedError
