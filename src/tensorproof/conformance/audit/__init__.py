"""The conformance matrix on other libraries' own calls, and all that a package needs to add one."""

from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.audit.causes import Cause, Convention
from tensorproof.conformance.audit.conventions import COMMON as COMMON_CONVENTIONS
from tensorproof.conformance.audit.libraries.numpy import numpy_calls
from tensorproof.conformance.matrix.arrays import Arrays

__all__ = ["COMMON_CONVENTIONS", "Adapter", "Arrays", "Cause", "Convention", "numpy_calls"]
