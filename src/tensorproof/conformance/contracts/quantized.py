"""Quantized weights."""

from tensorproof.conformance.contracts.model import Contract

CONTRACTS: list[Contract] = []
