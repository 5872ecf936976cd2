"""`tensorproof perplexity`."""


def perplexity() -> None:
    raise NotImplementedError
