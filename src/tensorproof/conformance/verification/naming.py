"""What a result calls the user's function."""


def name_of(function: object) -> str:
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", None) or type(function).__name__
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else str(name)
