"""Where Triton's interpreter differs from a GPU, and what cannot run on it at all."""

import mmap
import warnings

import pytest
import torch

pytest.importorskip("triton")
if torch.accelerator.is_available():
    pytest.skip("with a GPU, Triton compiles", allow_module_level=True)

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.math import rsqrt
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from tensorproof.conformance import verify
from tensorproof.conformance.verification.verify.interpreter import builder, routing
from tensorproof.conformance.verification.verify.interpreter.record import Record
from tensorproof.conformance.verification.verify.interpreter.session import Session

TWO = tl.constexpr(2.0)
X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


@triton.jit
def _map(source, out, scale, FUNCTION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, FUNCTION(tl.load(source + at), scale))


def mapped(function, x, dtype=None):
    """`function` of a block and of the float argument 0.3."""
    out = torch.empty(16, 16, dtype=dtype or x.dtype)
    _map[(1,)](x.contiguous(), out, 0.3, triton.jit(function))
    return out


def run(function, x, dtype=None):
    with Session(Record(), 0).active():
        return mapped(function, x, dtype)


def judged(function, x=X, reference=torch.clone):
    return verify(lambda x: mapped(function, x), lambda x: reference(x), x)


def identity(x, scale):
    return x


def arithmetic(x, scale):
    return tl.where(x < -0.5, -x, tl.fma(x, x, x) - 1.5) + tl.abs(x) * tl.full((), 3, x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_arithmetic_rounds_each_result(dtype):
    x = X.to(dtype)
    fused = (x.double() * x.double() + x.double()).to(dtype)
    assert torch.equal(run(arithmetic, x), torch.where(x < -0.5, -x, fused - 1.5) + x.abs() * 3)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_a_cast_rounds_to_nearest_and_float8_saturates(dtype):
    x = X * 8.0 ** torch.arange(-8, 8)
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    wanted = x.clamp(-limit, limit).to(dtype)
    assert torch.equal(run(identity, x, dtype).float(), wanted.float())
    assert torch.equal(run(identity, wanted, torch.float32), wanted.float())


def test_other_casts():
    def toward_zero(x, scale):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    assert torch.equal(run(toward_zero, X).view(torch.int32), X.view(torch.int32) >> 16 << 16)
    integers = (X * 1000).int()
    assert torch.equal(run(identity, integers, torch.bfloat16), integers.bfloat16())
    far = torch.tensor([1e20, -1e20, torch.nan, -2.7]).repeat(16, 4)
    assert run(identity, far, torch.int32)[0, :4].tolist() == [2**31 - 1, -(2**31), 0, -2]


def test_a_float_argument_is_float32():
    def scaled(x, scale):
        return x * scale + scale.to(tl.float32)

    assert torch.equal(run(scaled, X.bfloat16(), torch.float32), X.bfloat16().float() * 0.3 + 0.3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_sum_rounds_its_partial_sums(dtype):
    def total(x, scale):
        return x.sum(1, keep_dims=True)

    wanted = x = X.to(dtype)
    while wanted.shape[1] > 1:
        wanted = wanted[:, 0::2] + wanted[:, 1::2]
    assert not torch.equal(wanted, x.sum(1, keepdim=True))
    assert torch.equal(run(total, x), wanted.expand(16, 16))


@triton.jit
def _recurrence(gain, value, next_gain, next_value):
    return gain * next_gain, value * next_gain + next_value


@triton.jit
def _larger(a, b):
    if a > b:
        return a
    return b


def test_reductions_and_scans_of_any_function():
    def scanned(x, scale):
        return tl.associative_scan((x * 0 + 0.5, x), 1, _recurrence, reverse=True)[1]

    def extremes(x, scale):
        return tl.reduce(x, 0, _larger)[None, :] + tl.argmin(x, 1)[:, None] + tl.max(x)

    def ordered(x, scale):
        return tl.sort(x)

    steps = torch.arange(16.0)
    torch.testing.assert_close(run(scanned, X), X @ (0.5 ** (steps[:, None] - steps)).tril())
    assert torch.equal(run(extremes, X), X.amax(0) + X.argmin(1, keepdim=True) + X.max())
    assert torch.equal(run(ordered, X.bfloat16()), X.bfloat16().sort().values)


def test_a_dot_has_the_precision_that_it_asks_for():
    def default(x, scale):
        return tl.dot(x, x.T)

    def exact(x, scale):
        return tl.dot(x, x.T, allow_tf32=False)

    def split(x, scale):
        return tl.dot(x, x.T, input_precision="bf16x3")

    errors = [(run(f, X) - X.double() @ X.double().T).abs().max() for f in (exact, split, default)]
    assert errors[0] < 1e-5 < errors[1] < 1e-3 < errors[2] < 0.05


def test_python_means_what_it_does_to_the_compiler():
    def mixed(x, scale):
        total = (TWO * x).to(tl.float32)
        for step in range(3):
            total += step.to(tl.float32)
        return tl.where((x > 0 and not x > 1) or -2 < x < -1, max(total, 4.0), rsqrt(x * x))

    chosen = ((X > 0) & (X <= 1)) | ((X > -2) & (X < -1))
    wanted = torch.where(chosen, (2 * X + 3).clamp(min=4), 1 / X.abs())
    torch.testing.assert_close(run(mixed, X), wanted)


def test_libdevice():
    def functions(x, scale):
        rounded = libdevice.round(libdevice.floor(x * 4) / 2)
        return libdevice.tanh(x) + libdevice.erfc(x) + libdevice.pow(scale, x) + rounded

    halves = (X * 4).floor() / 2
    wanted = X.tanh() + X.erfc() + 0.3**X + (halves + halves.sign() / 2).trunc()
    torch.testing.assert_close(run(functions, X), wanted)


def test_numpy_does_not_warn():
    def overflowing(x, scale):
        return tl.max(tl.exp(x * 1e3) * 0, 0, keep_dims=True) + tl.log(x)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(overflowing, -X.abs()).isnan().all()


def test_atomics_descriptors_and_tables_of_pointers():
    @triton.jit
    def gather(descriptor, table, sums, lock):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        other = tl.load(table).to(tl.pointer_type(tl.bfloat16))
        values = tl.ravel(descriptor.load([1, 0])) + tl.load(other + tl.arange(0, 16))
        tl.atomic_add(sums + tl.arange(0, 16) % 2, values)
        tl.atomic_xchg(lock, 0)

    x, other = (X * 4).round().bfloat16(), torch.arange(16.0).bfloat16()
    sums, lock = torch.zeros(2, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    with Session(Record(), 0).active():
        descriptor = TensorDescriptor.from_tensor(x, [1, 16])
        gather[[2]](descriptor, torch.tensor([other.data_ptr()]), sums, lock)
    assert sums.tolist() == (2 * (x[1] + other).view(8, 2).sum(0)).tolist()


@triton.jit
def _copy(source, out, source_stride, out_stride):
    row, columns = tl.program_id(0), tl.arange(0, 16)
    tl.store(out + row * out_stride + columns, tl.load(source + row * source_stride + columns))


@pytest.mark.parametrize(
    ("strides", "reason"),
    [((1 << 40, 16), "output is wrong"), ((16, -(1 << 40)), "the tensors that it gives _copy")],
)
def test_a_wild_pointer_is_a_failure_and_not_a_crash(strides, reason):
    def kernel(x):
        _copy[(16,)](x, out := torch.empty_like(x), *strides)
        return out

    result = verify(kernel, lambda x: x.clone(), X)
    assert result.verdict == "fail"
    assert reason in str(result)


def test_an_offset_overflows_int32():
    memory = torch.frombuffer(mmap.mmap(-1, (2 << 30) + 16), dtype=torch.uint8)
    out = torch.empty(3, 16, dtype=torch.uint8)
    with Session(Record(), 7).active():
        _copy[(3,)](memory, out, 1 << 30, 16)
    assert out[:, 0].tolist() == [0, 0, 7]


def assembly(x, scale):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


def bessel(x, scale):
    return libdevice.j0(x)


def odd_float8(x, scale):
    return x.to(tl.float8e4b15).to(tl.float32)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(assembly, "inline assembly"), (bessel, "__nv_j0f"), (odd_float8, "fp8e4b15")],
)
def test_what_the_interpreter_lacks_gets_no_verdict(function, reason):
    result = judged(function)
    assert result.verdict == "none"
    assert reason in str(result)


def test_a_fallback_is_not_taken_for_the_kernel():
    def kernel(x):
        try:
            return mapped(assembly, x)
        except Exception:
            return x.clone()

    assert verify(kernel, lambda x: x.clone(), X).verdict == "none"


def asserts_cuda(x):
    assert x.is_cuda


@pytest.mark.parametrize(
    "kernel",
    [
        asserts_cuda,
        lambda x: torch.empty_like(x, device="cuda"),
        lambda x: torch.cuda.get_device_properties(0),
        lambda x: triton.runtime.driver.active.get_current_target(),
        lambda x: _copy.warmup(x, x, 16, 16, grid=(1,)),
    ],
)
def test_asking_for_a_gpu_gets_no_verdict(kernel):
    result = verify(kernel, lambda x: x.clone(), X)
    assert result.verdict == "none"
    assert "GPU" in str(result)


def ragged(x, scale):
    return tl.arange(0, 10)


def misspelt(x, scale):
    return y  # noqa: F821


def branches(x, scale):
    return x if x > 0 else -x


def insists(x, scale):
    tl.static_assert(x.dtype == tl.float16, "only float16")


def narrow_tanh(x, scale):
    return libdevice.tanh(x.to(tl.bfloat16))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (ragged, "power of 2"),
        (misspelt, "NameError"),
        (branches, "not a condition"),
        (insists, "only float16"),
        (narrow_tanh, "bf16"),
    ],
)
def test_what_would_not_compile_fails(function, reason):
    result = judged(function)
    assert result.verdict == "fail"
    assert reason in str(result)


@pytest.fixture
def probed_again():
    routing._broken_dtypes.cache_clear()
    yield
    routing._broken_dtypes.cache_clear()


def test_a_dtype_that_fails_the_probe_gets_no_verdict(monkeypatch, probed_again):
    monkeypatch.setitem(builder.DTYPES, "bf16", builder.DTYPES["uint16"])
    assert "gets bf16 wrong" in str(judged(identity, X.bfloat16()))
    assert judged(identity, X.half()).ok


def test_an_interpreter_that_fails_the_probe_gives_no_verdict(monkeypatch, probed_again):
    monkeypatch.setattr(builder.Builder, "create_fmul", builder.Builder.create_fadd)
    result = judged(identity)
    assert result.verdict == "none"
    assert "its arithmetic is wrong" in str(result)


def test_triton_is_left_as_it_was():
    def state():
        classes = triton.JITFunction, interpreter.InterpretedFunction, triton.runtime.Autotuner
        owners = tl.core, tl.tensor, tl.dtype, interpreter.interpreter_semantic, *classes
        return [dict(vars(owner)) for owner in owners], set(globals()), interpreter._get_np_dtype

    before = state()
    assert judged(identity).ok
    assert not judged(assembly).ok
    assert state() == before


def test_a_kernel_may_overwrite_the_input_that_it_is_allowed_to():
    @triton.jit
    def double(x, row_stride, column_stride):
        at = x + tl.program_id(0) * row_stride + tl.arange(0, 16) * column_stride
        tl.store(at, tl.load(at) * 2)

    def kernel(x):
        double[(16,)](x, *x.stride())
        return x

    result = verify(kernel, lambda x: x * 2, X, mutates="x")
    assert result.ok, result
