import sys

import pytest

from tensorproof.bench.plot import figure_of
from tensorproof.cli.bench import _draw


def report(*ratios, **changes):
    rows = [
        {"op": "sum", "shape": shape, "dtype": dtype, "ratio": ratio, "bare_ratio": bare}
        for shape, dtype, ratio, bare in ratios
    ]
    peers = {"peer": {"name": "torch", "version": "2"}, "bare": {"name": "mlx", "version": "1"}}
    return {"device": "metal", "environment": {"gpu": "$\\M$"}, "rows": rows, **peers, **changes}


def test_each_ratio_is_a_mark_on_its_line_in_its_peers_panel():
    figure = figure_of(
        report(("8", "float32", 2.0, 0.5), ("8", "float16", None, 0.9), ("9", "float32", 0.1, None))
    )
    marks = [
        {s.get_label(): [(x, round(y)) for x, y in s.get_offsets()] for s in axes.collections}
        for axes in figure.axes
    ]
    assert marks == [
        {"float32": [(2, 0), (0.1, 1)]},
        {"float32": [(0.5, 0)], "float16": [(0.9, 0)]},
    ]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["sum 8", "sum 9"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["float32", "float16"]


def test_a_model_is_drawn_by_phase():
    rows = [{"phase": "prefill", "ratio": 1.5}, {"phase": "decode", "ratio": 3.0}]
    [axes] = figure_of(report(rows=rows, model="tiny", dtype="float64")).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["prefill", "decode"]


def test_a_model_without_transformers_is_drawn_beside_its_fastest_peer():
    rows = [{"phase": "decode", "ratio": None, "best_ratio": 1.5}]
    [axes] = figure_of(report(rows=rows, model="tiny", dtype="4-bit", peer=None)).axes
    assert axes.get_xlabel().startswith("time of the fastest peer over ours")


@pytest.mark.parametrize(
    ("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_the_suffix_chooses_the_format(name, start, tmp_path):
    _draw(report(("8", "float32", 2.0, None)), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(("ratio", "cause"), [(None, "beside a peer"), (2, "[plot]")])
def test_with_nothing_to_draw_or_draw_with_it_says_so(ratio, cause, tmp_path, monkeypatch, capsys):
    if ratio:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    _draw(report(("8", "float32", ratio, None)), tmp_path / "a.png")
    message = capsys.readouterr().err
    assert message.startswith("Drew no plot")
    assert cause in message
    assert not list(tmp_path.iterdir())
