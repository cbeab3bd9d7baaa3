"""The progress bar."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
# A run that is over sooner than this needs no progress bar, nor tqdm's import.
_SECONDS_BEFORE_BAR = 2.0


def with_progress(items: Iterable[T], total: int, unit: str, progress: bool | None) -> Iterator[T]:
    remaining, done = iter(items), 0
    if not progress:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        due = time.monotonic() + _SECONDS_BEFORE_BAR if progress is None and watched else math.inf
        for item in remaining:
            yield item
            done += 1
            if time.monotonic() > due:
                break
        else:
            return
    from tqdm.auto import tqdm

    with tqdm(total=total, initial=done, unit=unit) as bar:
        for item in remaining:
            try:
                yield item
            finally:  # the last item counts too, though its loop ends by a break
                bar.update()
