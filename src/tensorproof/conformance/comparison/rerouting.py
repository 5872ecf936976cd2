"""Carrying out a function's ops on another device than that of its tensors.

What a function closes over cannot be found, let alone moved. So its tensors stay at home, and each
gets a twin on the device when an op first takes it. The op runs on the twins, and its results are
copied home. No kernel under test ever touches the user's memory.
"""

import weakref
from collections.abc import Callable, Sequence

from tensorproof.conformance.comparison.layouts import copied_to
from tensorproof.conformance.comparison.trail import Trail
from tensorproof.conformance.matrix.actual import read
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.op import OPS
from tensorproof.kernels.plan import Outputs, Plan, interceptor
from tensorproof.kernels.scopes import run_with
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import BORROWED, Tensor

_VIEWS_BY_A_BODY = ("squeeze", "expand_dims")


class Rerouter:
    """An interceptor. Those outside it see only the ops on `device`."""

    def __init__(self, device: str) -> None:
        self.trail = Trail()
        self._device = device
        self._twins: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

    def __call__(
        self, plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]
    ) -> Outputs:
        tensors = {n: x for n, x in enumerate(arguments) if type(x) is Tensor}
        if any(x._array is None for x in tensors.values()):  # `explain` computes nothing
            return proceed()
        op = OPS[plan.call.op]
        fresh = {n: x for n, x in tensors.items() if id(x) not in self._twins}
        moved = [self._twin(x) if type(x) is Tensor else x for x in arguments]
        if "device" in op.names:
            moved[op.names.index("device")] = self._device
        self.trail.begin(plan.call, fresh)
        made = op.apply(moved)
        twins = made if isinstance(made, tuple) else (made,)
        # A write gets new memory at home too, which leaves the variable's old value whole.
        if (plan.is_view and op.name != "write") or op.name in _VIEWS_BY_A_BODY:
            view = run_with(interceptor, None, op.apply, list(arguments))
            assert isinstance(view, Tensor)
            results = [view]
        else:
            results = list(map(_at_home, plan.call.outputs, twins))
            self.trail.end(results)
        for result, twin in zip(results, twins, strict=True):
            self._pair(result, twin)
        return tuple(results) if isinstance(made, tuple) else results[0]

    def on_device(self, x: Tensor) -> Tensor:
        """What the device made for `x`, or `x` if no op did."""
        return self._twins[id(x)][1] if id(x) in self._twins else x

    def close(self) -> None:
        self._twins.clear()

    def _twin(self, x: Tensor) -> Tensor:
        if id(x) in self._twins:
            return self._twins[id(x)][1]
        twin = copied_to(x, self._device)
        self._pair(x, twin)
        return twin

    def _pair(self, x: Tensor, twin: Tensor) -> None:
        if x._lease is not BORROWED:  # whose owner may change it between two ops
            twins, key = self._twins, id(x)
            twins[key] = weakref.ref(x, lambda _: twins.pop(key, None)), twin


def _at_home(spec: Spec, twin: Tensor) -> Tensor:
    return Tensor(spec.like(), backend_for(spec.device).from_numpy(read(twin)))
