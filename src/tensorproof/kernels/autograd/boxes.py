"""What assignable arrays held in the forward pass, for the code that the backward pass runs."""

from collections.abc import Callable
from typing import TypeVar
from weakref import ref

from tensorproof.kernels.tensor import Box, Tensor

T = TypeVar("T")


class Boxes:
    def __init__(self) -> None:
        self._notes: dict[int, tuple[ref[Box], Tensor]] = {}

    def note(self, box: Box) -> None:
        """Keep the contents of `box`, unless earlier ones are kept."""
        known = self._notes.get(id(box))
        if known is None or known[0]() is not box:
            self._notes[id(box)] = ref(box), box._held

    def forget_dead(self) -> None:
        """Nothing can read those again, and their contents would take up memory."""
        self._notes = {key: note for key, note in self._notes.items() if note[0]() is not None}

    def again(self, work: Callable[[], T]) -> T:
        """Run `work` on the kept contents, and then put the present ones back."""
        noted = [(reference(), old) for reference, old in self._notes.values()]
        alive = [(box, old, box._held) for box, old in noted if box is not None]
        try:
            for box, old, _ in alive:
                box._held = old
            return work()
        finally:
            for box, _, present in alive:
                box._held = present
