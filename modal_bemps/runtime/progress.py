"""Progress bars that appear only once work turns out to be long."""

import sys

from tqdm.auto import tqdm


def progress(description: str, total: int, unit: str) -> tqdm:
    """Return a bar on standard error. ``TQDM_DISABLE=1`` turns all of them off."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    pause = 0.2 if watched else 10  # Redraw rarely when the output goes to a log file.
    return tqdm(desc=description, total=total, unit=unit, delay=2, mininterval=pause, leave=False)
