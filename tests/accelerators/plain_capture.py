"""The tests of `capture` as a module, found by its path: Hugging Face has a `kernels` too."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location("plain", Path(__file__).parents[1] / "kernels" / "test_capture.py")
plain = module_from_spec(_spec)
_spec.loader.exec_module(plain)
noise, same_bits = plain.noise, plain.same_bits
