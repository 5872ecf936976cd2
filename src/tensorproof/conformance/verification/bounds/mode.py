"""Following a reference op by op: the rule for each, or the steps into which it is taken apart.

The reference runs in its own dtypes, so its casts, its `finfo` and its branches on a dtype are
what its author wrote. Those values only carry shapes. The ones that count are in their shadows.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensorproof.conformance.verification.bounds import kinds, sums
from tensorproof.conformance.verification.bounds.algorithms import ALGORITHMS
from tensorproof.conformance.verification.bounds.call import Call, listed
from tensorproof.conformance.verification.bounds.decompositions import DECOMPOSITIONS, for_each
from tensorproof.conformance.verification.bounds.lanes import Lanes
from tensorproof.conformance.verification.bounds.shadows import NoBound, is_real_valued

aten = torch.ops.aten
_WAYS_OUT = ("numpy", "tolist", "data_ptr", "__array__", "__dlpack__")
# torch spells these out before a dispatch mode sees them, with casts that are not the author's.
_FUSED = ("scaled_dot_product_attention", "rms_norm")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@contextmanager
def following(lanes: Lanes) -> Iterator[None]:
    """Within this, every op that torch runs is run on `lanes` too."""
    ops = _Ops(lanes)
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(_Functions(ops))
        stack.enter_context(ops)
        yield


class _Functions(TorchFunctionMode):
    """What has to be seen before torch has turned it into ATen ops, or would never be."""

    def __init__(self, ops: "_Ops") -> None:
        self._ops = ops

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WAYS_OUT and is_real_valued(args[0]):
            raise NoBound(
                f"the reference takes floats out of torch by {name}(), where its arithmetic cannot "
                "be followed; write that part in torch's ops"
            )
        if name in _FROM_LISTS and any(map(is_real_valued, _nested(args[name == "new_tensor" :]))):
            raise NoBound(
                f"the reference makes a tensor from a list of tensors by {name}(), which reads "
                "them out of torch; use torch.stack"
            )
        if func is torch.autograd.grad:  # A backward pass in Python has to be seen too.
            with self:
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with ExitStack() as stack:
            if name in _FUSED:
                stack.enter_context(self._ops.inside(func))
            elif name in _RECURRENT:  # Without these libraries, torch spells out each step.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
                stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
                torch._C._set_mkldnn_enabled(False)
            return func(*args, **kwargs or {})


def _nested(args: Sequence[Any]) -> list[Any]:
    return pytree.tree_leaves([arg for arg in args if isinstance(arg, list | tuple)])


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, lanes: Lanes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lanes = lanes
        self._open: list[object] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and skipping would import dynamo, which takes seconds."""
        return False

    @contextmanager
    def inside(self, func: object) -> Iterator[None]:
        self._open.append(func)
        try:
            yield
        finally:
            self._open.pop()

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not isinstance(func, OpOverload):
            raise NoBound(f"the reference uses {func}, whose inner functions cannot be followed")
        call = Call(func, args, kwargs or {}, is_inside=bool(self._open))
        if func.namespace == "prims" and hasattr(func, "impl_aten"):
            return self._in_steps(call, func.impl_aten)
        if torch._C._dispatch_has_kernel(func._name) and func._can_decompose():
            with self:
                return func.decompose(*args, **call.kwargs)
        if func is aten._efficientzerotensor.default:  # It has no storage to shadow.
            return aten.zeros.default(*args, **call.kwargs)
        for tensor in self._read_as_other_dtype(call):
            self._lanes.expose_bits(tensor)
        if self._is_alias(call):
            return call.run()
        if call.name in ("copy_", "_to_copy"):
            return self._copy(call)
        if call.name.startswith("_foreach_") and not func._schema.is_mutable:
            with self:
                return for_each(call.name.removeprefix("_foreach_"), args, call.kwargs)
        is_plain = func.namespace == "aten" and not any(a.is_out for a in func._schema.arguments)
        if call.operands and is_plain and call.name in DECOMPOSITIONS:
            result = self._in_steps(call, DECOMPOSITIONS[call.name])
            if result is not NotImplemented:
                return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NoBound(
                f"the reference draws random numbers ({func}); call eval() on a module with "
                "dropout, or pass the random values in as an input"
            )
        if func._schema.is_mutable and (call.operands or func.namespace != "aten"):
            return self._in_place(call)
        return self._by_rule(call)

    def _read_as_other_dtype(self, call: Call) -> list[Tensor]:
        """Tensors on a storage that has a shadow of another dtype, as after `view(torch.int32)`."""
        if call.func.is_view:
            is_recast = (
                call.func is aten.view.dtype
                and call.args[1].to_real() != call.args[0].dtype.to_real()
            )
            return call.operands if is_recast else []
        tensors = (value for value in call.values if isinstance(value, Tensor))
        found = (
            (t, self._lanes.shadows.stored_under(t)) for t in tensors if t.layout == torch.strided
        )
        return [t for t, shadow in found if shadow and shadow.dtype != t.dtype.to_real()]

    def _is_alias(self, call: Call) -> bool:
        return (
            call.func.is_view
            or torch.Tag.inplace_view in call.func.tags
            or call.name in kinds.UNMARKED_VIEWS
            or call.func.namespace == "profiler"
        )

    def _by_rule(self, call: Call) -> Any:
        lanes, name = self._lanes, call.name
        if call.func.namespace != "aten":
            raise NoBound(
                f"the reference uses the custom op {call.func}, whose arithmetic cannot be "
                "followed; write it in torch's ops"
            )
        if name in kinds.UNINITIALIZED:
            return lanes.leave_open(call.run())
        if name in kinds.SETS and call.operands:
            return lanes.distinct(call)
        reads_floats = bool(call.operands) and name not in kinds.FACTORIES
        rule = self._rule(call) if reads_floats else None
        if reads_floats and rule is None and self._can_take_apart(call):
            return self._in_steps(call, decomposition_table[call.func])
        returned = call.run()
        results = listed(returned)
        floats = [result for result in results if is_real_valued(result)]
        if not reads_floats:
            if floats:
                lanes.create(call, results)
            return returned
        if floats:
            if rule is None and torch.Tag.pointwise not in call.func.tags:
                raise NoBound(f"no bound can be derived for {call.func}{self._within()}")
            (rule or lanes.elementwise)(call, results)
        if any(result is not None and not is_real_valued(result) for result in results):
            results = lanes.decide(call, results)
        return type(returned)(results) if isinstance(returned, list | tuple) else results[0]

    def _rule(self, call: Call) -> Callable[[Call, list[Any]], None] | None:
        lanes, name = self._lanes, call.name
        if name in kinds.CORRECTLY_ROUNDED or name in kinds.FUNCTIONS:
            return lanes.elementwise
        if call.operands[0].is_complex() and name in ("abs", "sgn"):
            return lanes.elementwise
        if name in kinds.SELECTIONS or name in kinds.ORDERS:
            return lanes.select
        if name in sums.SUMS:
            if sums.only_writes(name, call.by_name()):
                return lanes.select
            return lambda call, results: lanes.add_up(call, results, sums.SUMS[name])
        if name in kinds.STEPS:
            return lambda call, results: lanes.step(call, results[0])
        if name in kinds.PRODUCTS_OF_ALL:
            return lambda call, results: lanes.multiply_all(call, results[0])
        return lanes.normwise if name in kinds.NORMWISE else None

    def _can_take_apart(self, call: Call) -> bool:
        """An op that comes up again within its own decomposition is a primitive."""
        is_decision = call.name in kinds.CLASSIFIERS or call.name in kinds.COMPARISONS
        return call.func in decomposition_table and call.func not in self._open and not is_decision

    def _within(self) -> str:
        outermost = self._open[0] if self._open else None
        return f", a step of {outermost}" if isinstance(outermost, OpOverload) else ""

    def _in_steps(self, call: Call, steps: Callable[..., Any]) -> Any:
        with self.inside(call.func), self:
            returned = steps(*call.args, **call.kwargs)
            is_new = call.func.namespace == "aten" and not call.func._schema.is_mutable
            if is_new and any(returned is operand for operand in call.operands):
                returned = returned.clone()
        if call.func in ALGORITHMS and call.operands[0].numel() and call.operands[0].dim():
            ALGORITHMS[call.func](self._lanes, call, returned)
        return returned

    def _copy(self, call: Call) -> Tensor:
        is_new = call.name == "_to_copy"
        source = call.args[0 if is_new else 1]
        if not isinstance(source, Tensor):
            source = torch.tensor(
                source, dtype=torch.float64 if isinstance(source, float) else None
            )
        for operand in call.operands:  # Their shadows are made from what they hold now.
            self._lanes.shadow(operand)
        target: Tensor = call.run()
        if is_real_valued(target):
            self._lanes.copy(target, source, call.is_inside, is_new)
        elif is_real_valued(source):
            whole = Call(aten._to_copy.default, [source], {"dtype": target.dtype}, call.is_inside)
            target.copy_(self._lanes.decide(whole, [target])[0])
        return target

    def _in_place(self, call: Call) -> Any:
        """An in-place or `out=` op is its plain form, and then a copy."""
        schema = call.func._schema
        outs = [argument.name for argument in schema.arguments if argument.is_out]
        plain = getattr(aten, call.name if outs else call.name.removesuffix("_"), None)
        if call.func.namespace != "aten" or plain is None or not (outs or call.name.endswith("_")):
            if self._can_take_apart(call):
                return self._in_steps(call, decomposition_table[call.func])
            raise NoBound(f"no bound can be derived for {call.func}{self._within()}")
        targets = [call.kwargs[name] for name in outs] or listed(call.args[0])
        kwargs = {name: value for name, value in call.kwargs.items() if name not in outs}
        with self:
            results = listed(plain(*call.args, **kwargs))
            with self.inside(call.func):
                for target, result in zip(targets, results, strict=True):
                    if outs and target.shape != result.shape:
                        target.resize_(result.shape)
                    target.copy_(result)
        return None if not schema.returns else targets[0] if len(targets) == 1 else tuple(targets)
