"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from processes import run_here

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def example(text, name):
    return pytest.param(text, id=name, marks=[pytest.mark.hub] if "gpt2" in text else [])


@pytest.mark.parametrize(
    "code",
    [
        example(code, f"{page.stem}-{n}")
        for page in PAGES
        for n, code in enumerate(blocks(page, "python"))
    ],
)
def test_a_python_example_runs_and_prints_what_its_comments_show(code, capsys):
    exec(code, {"__name__": "example"})

    printed = capsys.readouterr().out.splitlines()
    shown = re.findall(r"^# (.*)", code, re.MULTILINE)
    assert [line for line in shown if line not in printed] == []


@pytest.mark.parametrize(
    "line",
    [
        example(line, line.split()[1])
        for block in blocks(PAGES[0], "sh")
        for line in block.splitlines()
        if line.startswith("tensorproof ")
    ],
)
def test_a_command_in_the_readme_succeeds(line, tmp_path):
    _, command, *options = shlex.split(line, comments=True)
    if command == "conform":  # whose cells have tests of their own
        options += ["--dtype", "float32", "--check", "special"]

    finished = run_here(command, *options, cwd=tmp_path)

    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.strip()


def links(page):
    """Each relative link, as the file that it leads to and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Those that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_files_and_headings(page):
    assert [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_leads_to_every_page():
    listed = {target for target, _ in links(PAGES[0])}

    assert [page for page in PAGES[1:] if page.resolve() not in listed] == []
