"""The one exception of our own."""


class DivergenceError(FloatingPointError):
    """Training left the finite numbers.

    The network and the learner are as they were before the call that raised it.
    """


def diverged() -> DivergenceError:
    return DivergenceError(
        "training diverged: the error or the weights left the finite numbers, so this call "
        "was undone. Lower the learning rate, or scale the data with network.fit_scaling()"
    )
