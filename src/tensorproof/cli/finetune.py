"""`tensorproof finetune`."""


def finetune() -> None:
    raise NotImplementedError
