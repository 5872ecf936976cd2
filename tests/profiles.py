"""What the tests of `tp.profile` share."""

import json


def by_name(profile, by="op"):
    return {row.name: row for row in profile.rows(by, ceilings=False)}


def calls(profile, by="op"):
    return {name: row.calls for name, row in by_name(profile, by).items() if row.device}


def use_ceilings(monkeypatch, bandwidth=1e9, flops=1e10):
    """Measuring them takes a second."""
    monkeypatch.setattr(
        "tensorproof.kernels.profiling.ceilings._measured",
        lambda device, dtype, threads: bandwidth if dtype is None else flops,
    )


def slices_of(text):
    """Each slice of a trace after those around it. Perfetto drops any that overlap in part."""
    slices, around = [], []
    for event in json.loads(text)["traceEvents"]:
        if event["ph"] == "M":
            continue
        assert (event["ph"], event["pid"], event["tid"]) == ("X", 1, 1)
        event["start"] = int(event["ts"] * 1000)
        event["end"] = event["start"] + int(event["dur"] * 1000)
        assert event["end"] == (event["ts"] + event["dur"]) * 1000
        assert event["end"] > event["start"] >= (slices[-1][1]["start"] if slices else 0)
        around = [outer for outer in around if outer["end"] > event["start"]]
        assert all(event["end"] <= outer["end"] for outer in around), (around, event)
        slices.append((around, event))
        around = [*around, event]
    return slices
