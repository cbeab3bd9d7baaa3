"""Built for the baseline, because merely importing a wider build can crash an older CPU."""

from functools import cache

from bpcore.runtime.system cimport doubles_bfloat16_rate, vector_level


def supported_kernels():
    """Name the kernels that this CPU can run, narrowest first."""
    return ("baseline", "avx2", "avx512")[: vector_level() + 1]


@cache
def runs_bfloat16_faster():
    """Whether this CPU multiplies matrices faster in bfloat16 than in float32."""
    return doubles_bfloat16_rate()
