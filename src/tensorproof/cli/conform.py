"""`tensorproof conform`: run the conformance matrix on a device."""

from tensorproof.cli.common import DeviceOption, choose_device
from tensorproof.cli.matrix import Matrix, matrix_command
from tensorproof.kernels.errors import DeviceError


@matrix_command
def conform(device: DeviceOption = "auto", *, matrix: Matrix) -> None:
    """Check every op, in every dtype, against the numeric contract.

    Repeat a filter, or separate its names with commas. --fuzz, --exhaustive and --huge run in
    place of the fixed cases, except for those that --check names.
    """
    from tensorproof.conformance.workers.runner import run_jobs

    try:
        device = choose_device(device)
    except DeviceError:
        # The report says that no cell ran, so that an older one cannot be taken for this run's.
        matrix.write(run_jobs(device, matrix.jobs).to_json())
        raise
    with matrix.progress(device) as advance:
        report = run_jobs(device, matrix.jobs, advance, matrix.depth)
    matrix.finish(report)
