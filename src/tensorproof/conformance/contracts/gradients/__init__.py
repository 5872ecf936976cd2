"""The `gradient` check: which ops have it, with their cases and their bounds."""

from tensorproof.conformance.contracts.common.cases import Gradient
from tensorproof.conformance.contracts.gradients import arrays, network, pointwise

GRADIENTS: dict[str, Gradient] = pointwise.GRADIENTS | arrays.GRADIENTS | network.GRADIENTS
