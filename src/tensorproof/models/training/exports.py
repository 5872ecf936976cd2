"""Which files in a run's folder are the run's to replace, and which have become the user's."""

import hashlib
import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np

from tensorproof.files import replacing
from tensorproof.models.formats.microgpt import JSON_WEIGHTS
from tensorproof.serialization.reader import StoredTensor, tensors_in


def holds_weights(file: Path) -> bool:
    """Whether an exported file changes from step to step."""
    return file.suffix == ".safetensors" or file.name == JSON_WEIGHTS


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def replaceable(
    folder: Path, drafts: Path, written: Collection[str], is_format_1: bool
) -> dict[str, str]:
    """The digests of the files in `folder` that may give way to their namesakes in `drafts`.

    `drafts` is the export of the restored checkpoint, and `written` has the digests of what the run
    wrote. Other files stay as they are, and other weights are refused, since they cannot.
    """
    found = {}
    for draft in drafts.iterdir():
        if not (file := folder / draft.name).is_file():
            continue
        digest = digest_of(file)
        if digest not in written and digest != digest_of(draft):
            if not holds_weights(file):
                continue
            if not is_format_1:
                raise _in_the_way(file)
            _keep_if_other(file, draft)
        found[file.name] = digest
    return found


def _in_the_way(file: Path) -> FileExistsError:
    return FileExistsError(
        f"{file} is not what this run wrote, and going on would replace it; move it away"
    )


def _keep_if_other(file: Path, draft: Path) -> None:
    """Format 1 names no digests, and a kill may have left its weights a checkpoint behind."""
    if file.suffix == ".safetensors":
        ours, stored = tensors_in(draft), {tensor.name: tensor for tensor in tensors_in(file)}
        shares = {tensor.name: _share_changed(tensor, stored.get(tensor.name)) for tensor in ours}
        changed = [name for name, share in shares.items() if share]
        if not changed and len(stored) == len(ours):
            return
        # A step changes most numbers in most tensors, and damage changes few.
        if changed and sum(share > 0.5 for share in shares.values()) < len(shares) / 4:
            raise ValueError(
                f"{file} and the checkpoint beside it differ in {changed[0]}, so one of them is "
                f"damaged. Nothing was changed; to trust the checkpoint, move {file.name} away"
            )
    aside = file.with_name(f"{file.name}.old")
    if aside.exists() and digest_of(aside) != digest_of(file):
        raise _in_the_way(file)
    with replacing(aside) as copy:
        shutil.copyfile(file, copy)


def _share_changed(ours: StoredTensor, theirs: StoredTensor | None) -> float:
    if theirs is None or theirs.shape != ours.shape:
        return 1
    changed = total = 0
    for (_, rows), (_, others) in zip(ours.chunks(), theirs.chunks(), strict=True):
        narrow = min(rows.dtype, others.dtype, key=lambda dtype: dtype.itemsize)
        changed += int(np.count_nonzero(rows.astype(narrow) != others.astype(narrow)))
        total += rows.size
    return changed / total
