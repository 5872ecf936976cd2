"""Setting attributes for a while."""

from contextlib import ExitStack

_ABSENT = object()


def patch(stack: ExitStack, owner: object, name: str, value: object) -> None:
    old = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if old is _ABSENT:
        stack.callback(delattr, owner, name)
    else:
        stack.callback(setattr, owner, name, old)
