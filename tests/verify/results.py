"""What the tests read from a result, and the plainest reference."""


def doubled(x):
    return x * 2


def failure(result):
    assert result.verdict == "fail", result
    return result.to_json()["failure"]


def statuses(result):
    return {case["name"]: case["status"] for case in result.to_json()["cases"]}
