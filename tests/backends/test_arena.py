"""Large replays on `cpu` share one arena between calls, and free it with themselves."""

import gc
import weakref

import pytest

import tensorproof as tp
from tensorproof.backends.cpu import arena


@pytest.fixture(autouse=True)
def every_arena_is_large(monkeypatch):
    monkeypatch.setattr(arena, "MOST_KEPT_BYTES", 0)
    gc.collect()
    arena.release_spare()


def test_the_largest_arena_serves_all_and_results_do_not_lie_in_it():
    cube = tp.capture(lambda x: x @ x @ x)
    results, spares = [], []
    for size, value in [(8, 1), (8, 2), (8, 3), (32, 1), (32, 2), (32, 3), (8, 4)]:
        results.append((cube(tp.full((size, size), value, tp.float32, "cpu")), size**2 * value**3))
        spares.append(arena._spare[0] if arena._spare else None)
    assert all(tp.all(found == wanted) for found, wanted in results)
    assert spares[2].nbytes < spares[5].nbytes
    assert spares[6] is spares[5]


def test_the_arena_is_freed_with_its_function():
    cube = tp.capture(lambda x: x @ x @ x)
    for _ in range(3):
        cube(tp.ones((8, 8), device="cpu"))
    memory = weakref.ref(arena._spare[0])
    del cube
    gc.collect()
    assert memory() is None


def test_the_allocator_keeps_as_much_more_as_the_largest_results(monkeypatch):
    allowed = []
    monkeypatch.setattr(arena, "_result_sizes", [])
    monkeypatch.setattr(arena._native, "keep_extra_bytes", allowed.append)
    small, large = arena.Arena(0, 100), arena.Arena(0, 300)
    del large
    del small
    assert allowed == [100, 300, 100, 0]
