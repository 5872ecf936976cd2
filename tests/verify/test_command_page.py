"""The page of `tensorproof verify`, in a real browser, and its JUnit."""

import io
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from reports.browser import COLOURS, ROWS, luminance
from reports.samples import HOSTILE, SHOWN

from tensorproof.conformance import verify
from tensorproof.conformance.verification.command import reports
from tensorproof.conformance.verification.command.junit import verification_as_junit
from tensorproof.conformance.verification.command.page import verification_as_html
from tensorproof.conformance.verification.command.request import Request
from tensorproof.conformance.verification.command.stage import Stage

REQUEST = Request("reference.py", "kernel.py")
# The class of the shape under the point where the labels of two ticks cross.
SHADE_AT = """{
    const middle = (anchor, label) => {
        const found = [...document.querySelectorAll(`#map text[text-anchor=${anchor}]`)];
        const box = found.find(text => text.textContent === label).getBoundingClientRect();
        return [box.left + box.width / 2, box.top + box.height / 2];
    };
    const hits = document.elementsFromPoint(middle("middle", "%d")[0], middle("end", "%d")[1]);
    hits.map(hit => hit.getAttribute("class")).find(name => name?.startsWith("shade"));
}"""
BOXES = """[...document.querySelectorAll("#map, #map text")].map(element => {
    const box = element.getBoundingClientRect();
    return [box.left, box.top, box.right, box.bottom];
})"""


def flawed(x):
    y = 2 * x
    y[..., 24:, 96:] += 1
    y[..., :4, :16] = torch.nan
    return y


def report_of(kernel, *shape, cases="example"):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1
    found = verify(kernel, lambda x: x + x, x, cases=cases).to_json()
    return reports.finished(reports.blank(REQUEST) | found, REQUEST)


@pytest.fixture(scope="module")
def failed():
    return report_of(flawed, 32, 128)


def hostile(report):
    fault = report["failure"] | dict.fromkeys(("case", "reason", "traceback"), HOSTILE)
    fault["inputs"] = [HOSTILE]
    return report | {
        **dict.fromkeys(("kernel", "reference"), HOSTILE),
        "failure": fault | dict.fromkeys(("cause", "script"), HOSTILE) | {"small": fault},
        "picture": report["picture"] | {"result": HOSTILE},
        "cases": [{"name": HOSTILE, "status": "fail", "error_ratio": 2.0, "note": HOSTILE}],
        "warnings": [HOSTILE],
        "environment": {HOSTILE: HOSTILE},
    }


@pytest.fixture
def as_html():
    return verification_as_html


def test_a_failure_shows_its_small_case_its_script_and_its_cases(show, failed):
    page, failure = show(failed, scripts=False), failed["failure"]

    assert page.texts("#summary") == ['fail flawed: FAILED at "eager"']
    assert page.texts("#small .reason") == [failure["small"]["reason"]]
    assert page.texts("#script pre") == [failure["script"]]
    assert page.run(ROWS % "#cases")[1] == [f"example\n{failure['reason']}", "fail", "∞"]


def test_the_picture_puts_each_error_where_its_axes_say_and_marks_it_with_a_pattern(show, failed):
    page = show(failed, height=1200)

    places = [(0, 0), (64, 0), (0, 16), (96, 16), (64, 24), (96, 24), (127, 31)]
    shades = [page.run(SHADE_AT % place).removeprefix("shade-") for place in places]
    fills = "[...document.querySelectorAll('#legend rect')].map(e => getComputedStyle(e).fill)"
    labels = zip(page.texts("#legend li"), page.run(fills), strict=True)

    assert shades == [*"4000033"]
    assert [(text[:5] == "wrong", fill[:3] == "url") for text, fill in labels] == [
        (is_wrong, is_wrong) for is_wrong in (False, False, True, True, True)
    ]
    assert "160 of 2,048 cells hold a wrong element" in page.texts("figcaption")[0]
    assert "index on axis 1" in page.run("document.querySelector('#map').textContent")


@pytest.mark.parametrize("shape", [(), (1,), (70_001,), (2, 3), (70_001, 1), (3, 5, 7, 129)])
def test_any_shape_fits_a_phone_with_no_label_cut_or_over_another(show, shape):
    page = show(report_of(lambda x: 2 * x, *shape), width=360)

    frame, *labels = np.array(page.run(BOXES))

    assert page.run("document.documentElement.scrollWidth") == 360
    for place, box in enumerate(labels):
        assert (box[:2] >= frame[:2] - 1).all()
        assert (box[2:] <= frame[2:] + 1).all()
        assert not any((box[:2] < b[2:]).all() and (b[:2] < box[2:]).all() for b in labels[:place])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(show, failed, scheme):
    cases = [
        {"name": status, "status": status, "error_ratio": 0.5, "note": "why"}
        for status in ("pass", "refused", "set-aside", "fail")
    ]
    page = show(failed | {"cases": cases}, scheme=scheme, width=400)
    brightness = imread(io.BytesIO(page.screenshot()))[..., :3].mean()

    darker, lighter = np.sort(luminance(page.run(COLOURS))).T + 0.05

    assert brightness > 0.8 if scheme == "light" else brightness < 0.25
    assert len(darker) > 50
    assert (lighter / darker).min() >= 4.5  # WCAG's level AA
    assert page.run("document.documentElement.scrollWidth") == 400


def test_a_users_text_stays_text(show, failed):
    page = show(hostile(failed))

    page.click("header summary")

    assert page.run("document.querySelectorAll('img, script').length") == 0
    assert page.run("document.title").startswith(SHOWN)
    for selector in ("#script pre", "#traceback pre", "#small .reason", "#cases .note"):
        assert page.texts(selector) == [SHOWN]
    assert page.texts("#environment dt, #environment dd")[-2:] == [SHOWN] * 2
    assert SHOWN in page.texts("figcaption")[0]


def test_no_verdict_gives_its_reason_and_its_traceback(show):
    stage = Stage("reference", "calling get_inputs")
    report = reports.ended(reports.blank(REQUEST), stage, "crash", "crashes", "File a.py")

    page = show(reports.finished(report, REQUEST))

    assert page.texts("#summary")[0].endswith("while calling get_inputs, the reference crashes")
    assert (page.texts("#traceback pre"), page.texts("#cases")) == (["File a.py"], [])


def test_junit_holds_a_users_text_and_skips_what_was_refused(failed):
    refused = {"name": "layout/sliced/x", "status": "refused", "error_ratio": None, "note": "no"}
    report = hostile(failed)

    root = ElementTree.fromstring(
        verification_as_junit(report | {"cases": [refused, *report["cases"]]})
    )

    assert (root.get("tests"), root.get("failures"), root[0].get("skipped")) == ("2", "1", "1")
    assert root.find(".//failure").get("message") == SHOWN
    assert "wanted" in root.find(".//failure").text
