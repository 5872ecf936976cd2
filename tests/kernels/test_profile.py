"""`tp.profile`. No test depends on how long anything takes: some set the clock themselves."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from accelerators.test_interrupts import interrupted_at
from captures import counted
from modules import Tiny, assert_same, noise, some_ids, whole_step
from profiles import by_name, calls, slices_of, use_ceilings

import tensorproof as tp
from tensorproof import nn
from tensorproof.backends.numpy import NumpyBackend
from tensorproof.kernels import devices
from tensorproof.kernels.detours import detours
from tensorproof.kernels.dispatch import Kernel, KernelTable
from tensorproof.kernels.profiling import ceilings


@pytest.fixture(params=["cpu", "numpy", "mlx-cpu"])
def device(request):
    if reason := devices.why_unusable(request.param):
        pytest.skip(reason)
    with tp.default_device(request.param):
        yield request.param


@pytest.fixture(params=["eager", "replayed"])
def profile_of(request):
    """The profile of one call."""

    def run(fn, *arguments):
        if request.param == "replayed":
            fn = tp.capture(fn)
            fn(*arguments), fn(*arguments)  # The first may make state, and is then recorded again.
        with tp.profile() as p:
            fn(*arguments)
        assert ("(capture)" in by_name(p)) == (request.param == "replayed")
        assert "(recording)" not in by_name(p)
        return p

    return run


class Queued(NumpyBackend):
    """A user's back end that works only when it is waited for, by a clock that the test owns."""

    def __init__(self, device):
        self.device, self.now, self.waiting, own = device, 0, 0, KernelTable()
        for op, work, cost in (("exp", np.exp, 3000), ("matmul", np.matmul, 50_000)):
            own.register(op, [tp.float32])(self._builder(work, cost))
        # This one is itself written in ops.
        own.register("relu", [tp.float32])(
            lambda call: Kernel("in ops", lambda x: tp.maximum(tp.Tensor(call.output, x), 0)._array)
        )
        self.table = own.then(NumpyBackend.table)

    def _builder(self, work, cost):
        def run(*arrays):
            self.waiting += cost
            return work(*arrays)

        return lambda call: Kernel("queued", run)

    def synchronize(self):
        self.now, self.waiting = self.now + self.waiting, 0


def load_queued(variant):
    return Queued(f"queued:{variant}")


@pytest.fixture
def queued(monkeypatch, request):
    monkeypatch.setattr(devices, "_built_in", dict(devices._built_in))
    devices.register_device("queued", f"{__name__}:load_queued", automatic=False)
    backend = devices.backend_for(f"queued:{request.node.name}".lower())
    for name in ("declare.perf_counter_ns", "profiling.timer.clock"):
        monkeypatch.setattr(f"tensorproof.kernels.{name}", lambda: backend.now)
    monkeypatch.setattr(
        "tensorproof.kernels.profiling.profiler.perf_counter_ns", lambda: backend.now
    )
    with tp.default_device(backend.device):
        yield backend


def nanoseconds(p, by="op"):
    return {name: round(row.seconds * 1e9) for name, row in by_name(p, by).items() if row.seconds}


def test_each_op_gets_its_own_time_and_the_gaps_get_theirs(queued, profile_of):
    def work(x):
        with tp.layer("first"):
            y = tp.softmax(x @ x)
        return tp.exp(tp.exp(y))

    p = profile_of(work, tp.ones((4, 4)))

    times = nanoseconds(p)
    times.pop("(profiler)", None)  # the wait for the work of the recording
    assert times == {"matmul": 50_000, "exp": 6000, "softmax": 3000}
    assert calls(p) == {"matmul": 1, "exp": 2, "softmax": 1}
    assert nanoseconds(p, "layer")["first"] == 53_000
    assert nanoseconds(p, "kernel")["softmax exp: queued"] == 3000


def test_time_outside_ops_is_not_given_to_them(queued):
    class Slow(nn.Module):
        def forward(self, x):
            queued.now += 70
            return tp.exp(x)

    x = tp.exp(tp.ones(3))
    with tp.profile() as p:
        queued.now += 500
        Slow()(x)
    queued.now += 9

    expected = {"exp": 3000, "(profiler)": 3000, "(modules)": 70, "(other Python)": 500}
    assert nanoseconds(p) == expected
    assert p.wall_seconds == 6570e-9


def test_the_share_is_of_the_roofline(queued, monkeypatch):
    use_ceilings(monkeypatch, bandwidth=1e9, flops=1e10)
    x = tp.ones((50, 50))
    with tp.profile() as p:
        x @ x, x[:1] @ x, tp.exp(x), x.T

    shares = {row.name: row.ceiling_share for row in p.rows("shape") if row.ceiling_share}
    assert shares == pytest.approx(
        {
            "matmul float32[50, 50] float32[50, 50]": 30_000 / 50_000,
            "matmul float32[1, 50] float32[50, 50]": 10_400 / 50_000,
            "exp float32[50, 50]": 20_000 / 3000,
        }
    )
    use_ceilings(monkeypatch, bandwidth=1e9, flops=1e9)
    assert p.rows()[0].ceiling_share == pytest.approx((250_000 + 10_400) / 100_000)
    heading, matmul, *_, wall, note = str(p).splitlines()
    assert " ".join(heading.split()) == "Op Time Share Calls Each Kernel Bytes GB/s GFLOP/s Ceiling"
    assert " ".join(matmul.split()) == "matmul 100 us 97.1% 2 50 us 100% 40.4 kB 0.40 2.55 260%"
    assert wall.split() == ["Wall", "time", "103", "us", "100.0%"]
    assert "cache can pass 100%" in note
    assert p.table("shape", limit=1).splitlines()[2].split()[:4] == ["5", "more", "53", "us"]


def test_a_kernel_that_is_written_in_ops_is_one_kernel(queued):
    x = tp.ones(3)
    with tp.profile() as p:
        tp.relu(x)

    assert calls(p, "kernel") == {"relu in ops": 1}


def test_ceilings_are_measured_once_and_outside_the_rows(monkeypatch):
    monkeypatch.setattr(ceilings, "PROBE_SECONDS", 0.002)
    monkeypatch.setattr(ceilings, "_SIDES", (32,))
    monkeypatch.setattr(ceilings, "_measured", ceilings.cache(ceilings._measured.__wrapped__))
    x = tp.ones((8, 8), device="numpy")
    with tp.profile() as outer:
        with tp.profile() as p:
            x @ x
        assert p.rows(ceilings=False)[0].ceiling_share is None
        assert ceilings._measured.cache_info().misses == 0
        assert p.rows()[0].ceiling_share > 0
        str(p)

    assert ceilings._measured.cache_info().misses == 2
    assert calls(outer) == calls(p) == {"matmul": 1}


def test_a_ceiling_that_cannot_be_measured_leaves_its_column_empty(queued, monkeypatch):
    def refuse(nbytes):
        raise MemoryError

    monkeypatch.setattr(queued, "require_memory", refuse)
    with tp.profile() as p:
        tp.exp(tp.ones(3))

    assert p.rows()[0].ceiling_share is None
    assert "Ceilings" not in str(p)


def test_bytes_are_those_touched(device, profile_of):
    cache = tp.Variable(tp.zeros((100, 8)))

    def work(table, ids, row):
        rows = tp.index_select(table, ids)
        cache.write(rows, 5)
        return rows.T, tp.broadcast_to(row, (50, 8)) * 2.0, rows @ table.T

    rows = by_name(profile_of(work, noise(1000, 8), tp.asarray([1, 2, 3]), noise(8)))

    assert {name: row.bytes for name, row in rows.items() if row.op and row.bytes} == {
        "index_select": 24 + 96 + 96,
        "write": 96 + 96,
        "multiply": 32 + 4 + 1600,
        "matmul": 96 + 32_000 + 12_000,
    }
    assert rows["matmul"].flops == 2 * 3 * 8 * 1000


def test_quantized_ops_read_codes(profile_of):
    def work(x, ids, codes, scales):
        product = tp.quantized_matmul(x, codes, scales, bits=4)
        return product, tp.quantized_select(ids, codes, scales, bits=4)

    matrix = tp.zeros((10, 8), tp.uint32), tp.ones((10, 2))
    rows = by_name(profile_of(work, tp.ones((1, 64)), tp.asarray([7]), *matrix))

    assert (rows["quantized_matmul"].bytes, rows["quantized_matmul"].flops) == (696, 1280)
    assert rows["quantized_select"].bytes == 8 + 32 + 8 + 256


@pytest.mark.parametrize("source", ["argument", "computed", "returned", "variable", "constant"])
def test_attention_reads_the_used_part_of_its_cache(source, profile_of):
    fixed = tp.asarray([5, 9])
    variable = tp.Variable(fixed)

    def work(q, cache, given):
        computed = (given + 0)[::-1]
        live = {"argument": given, "variable": variable, "constant": fixed}.get(source, computed)
        mixed = tp.attention(q, cache, cache, causal=True, key_length=live)
        # These would take the memory of lengths that were thought dead.
        later = ((given * 7 + 1) * 3 + 1) * 5
        return mixed, later, computed if source == "returned" else None

    p = profile_of(work, noise(2, 4, 2, 8), noise(2, 2, 100, 8), tp.asarray([5, 9]))

    row = by_name(p)["attention"]
    assert row.bytes == 2 * 512 + 16 + 2 * (14 * 2 * 8 * 4)
    assert row.flops == 4 * (4 + 5 + 8 + 9) * 4 * 8


def test_decoding_reads_more_with_each_token_and_keeps_its_bits():
    def decode(model, tokens):
        cache = nn.Cache(model, 300)

        @tp.capture
        def step(ids):
            with cache.step(1) as now:
                return model(ids, now)

        ids = some_ids(1, 1)
        return [step(ids) for _ in range(tokens)]

    with tp.profile() as p:
        logits = decode(Tiny(), 290)

    assert_same(logits, decode(Tiny(), 290))
    row = by_name(p, ["layer", "op"])["layers.0.attention.attend attention"]
    assert (row.calls, row.bytes) == (290, sum(136 + 64 * n for n in range(1, 291)))


@pytest.mark.parametrize("inside", [range(4), range(1), range(1, 2), range(2, 3)], ids=str)
def test_training_keeps_its_bits_wherever_it_is_recorded(device, inside):
    def train(profiled):
        model, _, _, step = whole_step()
        step, runs = counted(step)
        for number in range(4):
            if number in profiled:
                with tp.profile() as p:
                    loss = step(noise(5, 4, seed=number))
                assert {"0", "3", "0, backward", "3, backward"} <= by_name(p, "layer").keys()
                assert calls(p)["adamw"] == 4
            else:
                loss = step(noise(5, 4, seed=number))
        return loss, model.state_dict(), tp.asarray(len(runs))

    assert_same(train(inside), train(()))


def test_a_cpu_replay_is_timed_inside_its_one_native_call(monkeypatch):
    step, x = tp.capture(lambda x: tp.exp(x.T).T + 1), noise(3, 3)
    step(x), step(x)
    monkeypatch.setattr("tensorproof.kernels.profiling.timer.step_by_step", None)
    with tp.profile() as p:
        step(x)

    assert calls(p) == {"exp": 1, "add": 1}
    assert "(compiling)" not in by_name(p)


def test_a_layer_may_be_named_by_its_number(profile_of):
    with tp.layer("block"):
        p = profile_of(tp.layer(3)(tp.exp), noise(3))

    assert calls(p, "layer") == {"block/3": 1}


@pytest.mark.parametrize("name", [None, "named"])
def test_a_checkpoints_backward_pass_lies_in_its_modules(name, profile_of):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))

        def forward(self, x):
            return tp.sum(tp.checkpoint(tp.layer(name)(self.block) if name else self.block)(x) * 2)

    model = Checkpointed()
    p = profile_of(nn.value_and_grad(model, lambda x: model(x) ** 2), noise(3, 4))

    first, second = 2 * 3 * 4 * 8, 2 * 3 * 8 * 2
    # Each product runs again, and then for its weight. The second also runs for its input.
    expected = {"block.0": first, "block.0, backward": 2 * first}
    expected |= {"block.1": second, "block.1, backward": 3 * second}
    if name:
        expected = {name: first + second, f"{name}, backward": 2 * first + 3 * second}
    assert {layer: row.flops for layer, row in by_name(p, "layer").items() if row.flops} == expected


def test_an_empty_product_reads_nothing(profile_of):
    row = by_name(profile_of(tp.matmul, tp.ones((0, 8)), tp.ones((8, 8))))["matmul"]

    assert (row.calls, row.bytes, row.flops) == (1, 0, 0)


def test_a_replay_lies_in_the_layers_of_its_caller(device):
    step, x = tp.capture(tp.layer("inner")(tp.exp)), noise(3)
    with tp.layer("recorded"):
        step(x)
    with tp.profile() as p:
        step(x)
        with tp.layer("replayed"):
            step(x)

    assert calls(p, "layer") == {"inner": 1, "replayed/inner": 1}


@pytest.mark.parametrize("device", ["cpu", "numpy"], indirect=True)
def test_every_grouping_has_the_same_totals(device, profile_of):
    model = Tiny(layers=2)
    p = profile_of(nn.value_and_grad(model, model.loss), some_ids(2, 5))

    def totals(by):
        rows = p.rows(by, ceilings=False)
        return [sum(asdict(row)[field] for row in rows) for field in ("seconds", "bytes", "flops")]

    for by in ("shape", "layer", "kernel", ("layer", "shape")):
        assert totals(by) == pytest.approx(totals("op"))
    assert totals("op")[0] == pytest.approx(p.wall_seconds)
    assert all(0 <= row.kernel_seconds <= row.seconds for row in by_name(p, "shape").values())
    assert "layers.1.attention.attend, backward" in by_name(p, "layer")
    assert {row.layer for row in p.rows("layer", depth=1, ceilings=False) if row.device} == {
        name + way
        for name in ("embed", "layers.0", "layers.1", "head", "no layer")
        for way in ("", ", backward")
    }


@pytest.mark.parametrize("device", ["cpu", "numpy"], indirect=True)
def test_the_trace_nests_layers_around_their_ops(device, profile_of, tmp_path):
    model = Tiny(layers=2)
    p = profile_of(nn.value_and_grad(model, model.loss), some_ids(2, 5))
    p.export_chrome_trace(tmp_path / "trace.json")

    slices = slices_of((tmp_path / "trace.json").read_text())

    ops = [(around, event) for around, event in slices if event["cat"] == "op"]
    outermost = [e for around, e in ops if not any(outer["cat"] == "op" for outer in around)]
    assert len(outermost) == sum(calls(p).values())
    assert sum(e["args"]["bytes"] for e in outermost) == sum(
        row.bytes for row in by_name(p).values() if row.op
    )
    paths = {
        (*(outer["name"] for outer in around if outer["cat"] == "layer"), event["name"])
        for around, event in ops
    }
    assert ("layers.1", "attention", "attend", "attention") in paths
    assert ("layers.0", "norm", "gradient of rms_norm", "rms_norm_backward") in paths
    assert [e["name"] for _, e in slices].count("layers.1") == 2  # forward and backward


def test_the_trace_has_the_times_of_its_ops(queued):
    x = tp.ones((4, 4))
    with tp.profile() as p:
        queued.now += 1001
        with tp.layer("one"):
            tp.exp(x @ x)
        queued.now += 500
        tp.exp(x)

    slices = [e for _, e in slices_of(p.chrome_trace()) if e["cat"] != "other"]
    assert [e["name"] for e in slices] == ["one", "matmul", "exp", "exp"]
    times = [time for e in slices for time in (e["ts"], e["dur"])]
    # What takes no time on this clock is drawn an eighth of a microsecond long.
    assert times == pytest.approx([1, 53, 1, 50, 51, 3, 54.5, 3], abs=0.25)


def test_a_full_trace_leaves_the_rows_whole():
    step, x = tp.capture(lambda x: tp.cumsum(x) + x), noise(3)
    step(x), step(x), tp.sin(x)
    with tp.profile(max_events=10) as p:
        for _ in range(600):
            step(tp.sin(x))

    assert calls(p) == {"sin": 600, "cumsum": 600, "add": 600}
    assert (len(slices_of(p.chrome_trace())), p.dropped_events) == (9, 2391)
    assert json.loads(p.chrome_trace())["otherData"]["dropped_events"] == 2391


def test_a_trace_replaces_only_another(tmp_path):
    with tp.profile() as p:
        pass
    path = tmp_path / "trace.json"
    path.write_text('{"traceEvents": []}')

    with pytest.raises(FileExistsError, match="overwrite=True"):
        p.export_chrome_trace(path)
    assert path.read_text() == '{"traceEvents": []}'
    p.export_chrome_trace(path, overwrite=True)
    p.export_chrome_trace(str(path))
    assert (slices_of(path.read_text()), [*tmp_path.iterdir()]) == ([], [path])
    with pytest.raises(FileExistsError, match="name a file"):
        p.export_chrome_trace(tmp_path, overwrite=True)
    with pytest.raises(FileNotFoundError, match="the folder"):
        p.export_chrome_trace(tmp_path / "none/trace.json")
    assert str(p).endswith("No op ran in this thread.")


def test_profiles_nest_and_leave_other_threads_alone():
    x = noise(3)
    with tp.profile() as outer, ThreadPoolExecutor(1) as pool:
        tp.exp(x)
        with tp.profile() as inner:
            tp.sin(x)
            assert calls(outer) == {"exp": 1, "sin": 1}

        def elsewhere():
            tp.log(x)
            with tp.profile() as own:
                tp.cos(x)
            return own

        other = pool.submit(elsewhere).result()
        tp.exp(x)
    tp.exp(x)

    assert [calls(p) for p in (outer, inner, other)] == [
        {"exp": 2, "sin": 1},
        {"sin": 1},
        {"cos": 1},
    ]
    assert not detours


def test_it_works_with_checked_and_explain_in_either_order():
    x, large = noise(3), tp.asarray([1e3])
    with tp.profile() as outside, tp.checked():
        tp.exp(x)
    with tp.checked(), tp.profile() as inside:
        tp.exp(x)
    with tp.profile() as explained:
        assert tp.explain(tp.exp, x).kernel == "native.elementwise"
    with tp.profile(), tp.checked(), pytest.raises(tp.NumericError, match="exp"):
        tp.exp(large)

    assert [calls(p) for p in (outside, inside, explained)] == [{"exp": 1}, {"exp": 1}, {}]


def test_errors_pass_through_and_the_profile_goes_on(device):
    step, x, good, bad = tp.capture(tp.take), noise(3), tp.asarray([1]), tp.asarray([3])
    step(x, good)
    with tp.profile() as p:
        with pytest.raises(IndexError, match=r"^take"):
            step(x, bad).numpy()
        with pytest.raises(TypeError, match="matmul"):
            x @ good
        step(x, good)

    assert calls(p) == {"take": 1}


def test_ctrl_c_at_no_instant_leaves_it_on():
    step, x = tp.capture(tp.exp), noise(3)

    def work():
        with tp.profile():
            step(x + x).numpy()

    work(), work()
    for instant in range(1, interrupted_at(0, work) + 1):
        interrupted_at(instant, work)
        assert not detours, instant


def test_transfers_and_functions_that_are_not_replayed_have_rows(device):
    kept = []
    step, x = tp.capture(lambda x: kept.append(x + 1)), noise(3)
    with tp.profile() as p:
        tp.asarray(np.zeros(100, np.float32)).numpy(), x[0].item()
        step(x), step(x)

    rows = by_name(p)
    assert [(rows[n].calls, rows[n].bytes) for n in ("(to device)", "(to host)")] == [
        (1, 400),
        (2, 404),
    ]
    assert (rows["(recording)"].calls, rows["(not replayed)"].calls, rows["add"].calls) == (1, 1, 2)


def test_a_finished_profile_keeps_no_weights_alive():
    weight = noise(3, 3).to("numpy")
    alive, step = weakref.ref(weight._array), tp.capture(weight.__matmul__)
    with tp.profile() as p:
        step(tp.ones(3, device="numpy")), step(tp.ones(3, device="numpy"))
    del weight, step
    gc.collect()

    assert (alive(), calls(p)["matmul"]) == (None, 2)


def test_misuse_is_named():
    p = tp.profile()
    with pytest.raises(RuntimeError, match="has not begun"):
        p.rows()
    with p, pytest.raises(RuntimeError, match="has been used"), p:
        pass
    for by in ("module", [], ["op", 3], None):
        with pytest.raises(ValueError, match="`by` is one of 'op', 'shape'"):
            p.rows(by)
    with pytest.raises(ValueError, match="`limit` must be 0 or more"):
        p.table(limit=-1)
    with pytest.raises(TypeError, match="max_events"):
        tp.profile(max_events="all")
    assert not detours
