import pytest

from tensorproof.conformance.reports.page import report_as_html


@pytest.fixture
def as_html():
    return report_as_html
