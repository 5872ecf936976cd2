"""Setting a kernel and its reference side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tensorproof.conformance.verification.bounds.estimate import Sampler
from tensorproof.conformance.verification.bounds.lanes import Inputs
from tensorproof.conformance.verification.bounds.noise import Noise, coarsest
from tensorproof.conformance.verification.bounds.shadows import is_real_valued
from tensorproof.conformance.verification.verify import modules
from tensorproof.conformance.verification.verify.arguments import Arguments
from tensorproof.conformance.verification.verify.calls import after_name
from tensorproof.conformance.verification.verify.case import SetAside, cotangent_name
from tensorproof.conformance.verification.verify.examiner import Examiner, Trial, is_finite
from tensorproof.conformance.verification.verify.kernel import Kernel
from tensorproof.conformance.verification.verify.layouts import arrangement_of, same_bits
from tensorproof.conformance.verification.verify.options import Options
from tensorproof.conformance.verification.verify.reference import Reference
from tensorproof.conformance.verification.verify.sizes import named_axes


class Pairing:
    """Checks the options against the inputs, and the reference against its example."""

    @torch.inference_mode(False)
    def __init__(
        self,
        kernel: Callable[..., object],
        reference: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        options: Options,
    ) -> None:
        self.options, self.warnings = options, list[str]()
        self.arguments = arguments = Arguments(reference, args, kwargs)
        self.axes = named_axes(arguments, options.axes, options.sizes)
        self._state, own = modules.state_of(reference), modules.state_of(kernel)
        if shared := set(self._state) & set(arguments.examples):
            raise ValueError(f"`{min(shared)}` is the name of both an input and a parameter")
        self.pairs = modules.paired(self._state, own)
        self.fixed = arguments.named("fixed", options.fixed, self._state) | arguments.masks()
        self.differentiated = self._differentiated()
        twins = {name: own[other] for name, other in self.pairs.items()}
        state = twins | {f"kernel.{n}": t for n, t in own.items() if n not in self.pairs.values()}
        borrowed = {name: t for name, t in self._state.items() if name not in self.pairs}
        differing = {
            name: self._state[name].detach().clone()
            for name, twin in twins.items()
            if not same_bits(self._state[name], twin)
        }
        dtypes = [t.dtype for t in (*arguments.examples.values(), *self._state.values())]
        floats = {
            dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex
        }
        self.examiner = Examiner(
            Reference(reference, arguments, self._state, self.differentiated),
            Kernel(
                kernel,
                arguments,
                state | borrowed,
                self.differentiated,
                _device(options),
                differing,
                self.pairs,
                set(borrowed),
            ),
            Sampler(Noise(options.seed), Inputs(are_float64=floats == {torch.float64})),
            options.seed,
            arguments.narrow or coarsest(dtypes),
            scratch=(),
        )
        self.example = self._example()
        for name in arguments.hiding_tensors():
            self.warnings.append(
                f"the tensors inside `{name}` are not varied or watched; pass them in a tuple"
            )
        learnt = [n for n, t in self._state.items() if isinstance(t, torch.nn.Parameter)]
        self._unpaired = [name for name in learnt if name not in self.pairs]
        if self._unpaired:
            self.warnings.append(
                "the kernel has no parameter with the name or the values of "
                f"{', '.join(self._unpaired)}, so it is not lent those, and none is varied"
            )

    def variable_state(self) -> dict[str, Tensor]:
        """The parameters that both can be given other values for. Ask after the first call."""
        kernel = self.examiner.kernel
        twins = {name: kernel.state[name] for name in self.pairs}
        if self._unpaired or not twins:
            return {}
        if modules.has_other_floats(kernel.function, twins):
            self.warnings.append(
                "the kernel holds floats that it may have computed from its parameters, so no "
                "parameter is varied"
            )
            return {}
        return {name: self._state[name] for name in self.pairs if name not in self.fixed}

    def _differentiated(self) -> list[str]:
        arguments, gradients = self.arguments, self.options.gradients
        learnt = [name for name, tensor in self._state.items() if tensor.requires_grad]
        if not gradients:
            if self.options.grad_outputs is not None:
                raise ValueError("grad_outputs needs gradients=True")
            return []
        if gradients is True:
            examples = arguments.examples
            marked = [name for name, t in examples.items() if t.requires_grad]
            # A parameter requires a gradient whether or not the caller has thought of it.
            if all(isinstance(examples[name], torch.nn.Parameter) for name in marked):
                marked = [
                    n
                    for n, t in examples.items()
                    if is_real_valued(t) and t.element_size() > 1 and n not in self.fixed
                ]
            names = marked + learnt
        else:
            chosen = arguments.named("gradients", gradients, learnt)
            names = [name for name in (*arguments.examples, *learnt) if name in chosen]
        for name, example in arguments.examples.items():
            if name in names and not (example.is_floating_point() or example.is_complex()):
                raise ValueError(f"`{name}` holds no floats, so it has no gradient")
        if not names:
            raise ValueError("there is no float input or parameter to take a gradient for")
        return names

    def _example(self) -> Trial:
        examiner, case = self.examiner, self.arguments.example()
        try:
            trial = examiner.trial(case)
            if self.options.grad_outputs is not None:
                trial = examiner.trial(self._with_grad_outputs(trial).case)
        except SetAside as error:
            raise ValueError(f"on the example inputs, {error}") from error.__cause__
        if not trial.plain.results:
            raise ValueError("the reference returns no tensor, and changes no input")
        if self.differentiated and not trial.plain.cotangents:
            raise ValueError("gradients are asked for, and no output of the reference has one")
        incoming = [cotangent_name(name) for name in trial.plain.cotangents]
        examiner.scratch = self.arguments.named(
            "mutates", self.options.mutates, [*incoming, *self._state]
        )
        given = {
            t.shape for t in case.tensors.values() if t.dtype == torch.float32 and t.numel() > 1
        }
        updated = (*trial.plain.outputs, *map(after_name, trial.plain.changed))
        kept = {
            trial.plain.results[n].shape
            for n in updated
            if trial.plain.results[n].dtype == torch.float32
        }
        examiner.sampler.inputs.wide_shapes = given & kept
        examiner.expects_finite = is_finite(trial.plain)
        return trial

    def _with_grad_outputs(self, trial: Trial) -> Trial:
        given, outputs = list(self.options.grad_outputs or ()), trial.plain.outputs
        if len(given) != len(outputs):
            raise ValueError(f"grad_outputs has {len(given)} entries, for {len(outputs)} outputs")
        # Inputs that are changed in place keep the gradients that were drawn for them.
        cotangents = {name: t for name, t in trial.plain.cotangents.items() if name not in outputs}
        arrangements = dict(trial.case.arrangements)
        for name, values in zip(outputs, given, strict=True):
            if values is None:
                continue
            if name not in trial.plain.cotangents:
                raise ValueError(f"the reference's {name} has no gradient; pass None for it")
            if not isinstance(values, Tensor) or values.shape != trial.plain.results[name].shape:
                shape = tuple(trial.plain.results[name].shape)
                raise ValueError(f"in grad_outputs, {name} needs a tensor of the shape {shape}")
            cotangents[name] = values.detach().to("cpu", copy=True)
            arrangements[cotangent_name(name)] = arrangement_of(values)
        self.examiner.undifferentiated = set(trial.plain.results) - set(cotangents)
        return replace(
            trial, case=replace(trial.case, cotangents=cotangents, arrangements=arrangements)
        )


def _device(options: Options) -> torch.device | None:
    if options.device is None:
        return None
    try:
        device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"torch cannot use the device {options.device!r}: {str(error).splitlines()[0]}"
        ) from None
    if device.type == "meta":
        raise ValueError("a kernel on the meta device computes nothing")
    return device
