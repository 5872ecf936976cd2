from collections.abc import Mapping

from tensorproof import kernels as tp
from tensorproof.models.config import Config
from tensorproof.models.families.family import Family


def stored_tensors(
    family: Family, config: Config, parameters: Mapping[str, tp.Tensor]
) -> dict[str, tp.Tensor]:
    """Views of the parameters, named and laid out as transformers has them."""
    return {
        family.full_name(piece.name): part.T if piece.transposed else part
        for parameter, pieces in family.pieces(config).items()
        for piece in pieces
        for part in [parameters[parameter][piece.rows]]
    }
