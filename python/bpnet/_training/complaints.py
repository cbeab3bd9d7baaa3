"""What the user should be warned of, once training has ended."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bpnet._training.assessment import Baselines
from bpnet._training.run import Run

_FEW_EPOCHS = 20
_MOST_LISTED = 8


def complaint(run: Run) -> str | None:
    complaints, baselines = [], Baselines()
    if (missed := _missed_target(run)) is not None:
        complaints.append(": ".join(missed))
    if _failed_to_learn(run, baselines):
        cause = _cause(run, baselines)
        complaints.append(f"training ended no better than a constant prediction: {cause}")
    return "; and ".join(complaints) or None


def summary(runs: Sequence[Run]) -> str | None:
    """One message for many runs, with details of the first that has each fault."""

    def listed(indices: list[int]) -> str:
        shown = ", ".join(map(str, indices[:_MOST_LISTED]))
        more = ", …" if len(indices) > _MOST_LISTED else ""
        return f"{len(indices)} of {len(runs)} learners ({shown}{more})"

    complaints, baselines = [], Baselines()
    ended = {i: run for i, run in enumerate(runs) if run.history.stop_reason != "diverged"}
    if diverged := [index for index in range(len(runs)) if index not in ended]:
        complaints.append(f"training diverged for {listed(diverged)}: try a lower learning rate")
    if missed := {index: miss for index, run in ended.items() if (miss := _missed_target(run))}:
        what, details = missed[min(missed)]
        complaints.append(f"{what} by {listed(list(missed))}. For the first, {details}")
    if failed := [index for index, run in ended.items() if _failed_to_learn(run, baselines)]:
        complaints.append(
            f"training ended no better than a constant prediction for {listed(failed)}. "
            f"For the first, {_cause(runs[failed[0]], baselines)}"
        )
    return "; and ".join(complaints) or None


def _missed_target(run: Run) -> tuple[str, str] | None:
    """Return what happened, and the details."""
    target, history = run.target, run.history
    if target is None or history.stop_reason == "target_error":
        return None
    error = target.present_error() if run.handle.knows_loss else history.errors[-1]
    if error <= target.error:
        return None
    return f"target_error={target.error:g} was not reached", (
        f"the error is {error:.3g} after {len(history.errors)} epochs "
        f"(stopped by {history.stop_reason})"
    )


def _failed_to_learn(run: Run, baselines: Baselines) -> bool:
    errors, reason = run.history.errors, run.history.stop_reason
    if reason == "target_error":
        return False
    # A few epochs may be only the start of a longer training, unless the network is stuck.
    is_brief = reason == "callback" or (reason == "epochs" and len(errors) < _FEW_EPOCHS)
    if is_brief and not (len(errors) > 1 and math.isclose(errors[0], errors[-1], rel_tol=1e-4)):
        return False
    baseline = baselines.for_run(run.handle, run.plan.training)
    return baseline.is_unbeaten_by(run.handle, only_if_stuck=is_brief)


def _cause(run: Run, baselines: Baselines) -> str:
    baseline = baselines.for_run(run.handle, run.plan.training)
    return baseline.likely_cause(run.handle.state, run.history.errors)
