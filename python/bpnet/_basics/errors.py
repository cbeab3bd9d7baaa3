"""The one exception of our own."""


class DivergenceError(FloatingPointError):
    """The loss or the weights became infinite or NaN. It is a ``FloatingPointError``.

    The ``run``, ``run_epoch`` or ``step`` that raised it was undone.

    Examples
    --------
    >>> line = bpnet.ActivationNetwork(bpnet.IdentityFunction(), 1, 1)
    >>> try:
    ...     bpnet.DeltaRuleLearning(line).run_epoch([[1e9]] * 100, [1] * 100)
    ... except DivergenceError:
    ...     print("The network is as it was.")
    The network is as it was.
    """


def diverged() -> DivergenceError:
    return DivergenceError(
        "training diverged: the error or the weights left the finite numbers, so this call "
        "was undone. Lower the learning rate, or scale the data with network.fit_scaling()"
    )
