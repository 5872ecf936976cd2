#!/usr/bin/env bash
# The lowest versions that pyproject.toml allows build the kernels, and pass the matrix and the
# tests that lean on those libraries. torch stays at its pin, as its older builds bring CUDA's
# gigabytes, and CuPy's lowest is not tried.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=$work/env/bin/python

lowest() {
  .venv/bin/python - "$@" <<'PYTHON'
import sys, tomllib
from packaging.requirements import Requirement

with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
groups = settings["project"]["optional-dependencies"] | {
    "build": settings["build-system"]["requires"],
    "run": settings["project"]["dependencies"],
}
for requirement in map(Requirement, (line for name in sys.argv[1:] for line in groups[name])):
    bounds = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    if not requirement.marker or requirement.marker.evaluate():
        extras = f"[{','.join(requirement.extras)}]" if requirement.extras else ""
        print(requirement.name + extras + "".join(f"=={bound}" for bound in bounds))
PYTHON
}

install() { "$python" -m pip install --quiet --no-compile "$@"; }

.venv/bin/python -m venv "$work/env"
export PATH="$work/env/bin:$PATH"
install $(lowest build run mlx mpi) cmake ninja torch==2.13.0 mpich matplotlib safetensors \
  pytest pytest-benchmark pytest-xdist hypothesis grimp
install --no-deps --no-build-isolation -C cmake.define.TENSORPROOF_HOST_ONLY=ON .

tensorproof conform --device cpu | tail -n 1
pytest -q -n 2 tests/{release,kernels,reports} tests/test_{docs,package}.py \
  tests/conformance/test_conform_command.py tests/training/test_processes.py

# transformers raises tokenizers and huggingface_hub, and leaves the others as they are.
install "$(lowest bench | grep transformers)" peft
pytest -q -n 2 tests/outputs tests/models/test_{constraints,json_schema,sandbox,gguf}.py \
  tests/bench/test_bench_command.py
