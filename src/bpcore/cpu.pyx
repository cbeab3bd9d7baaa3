"""Built for the baseline, because merely importing a wider build can crash an older CPU."""

from bpcore.runtime.system cimport vector_level


def supported_kernels():
    """Name the kernels that this CPU can run, narrowest first."""
    return ("baseline", "avx2", "avx512")[: vector_level() + 1]
