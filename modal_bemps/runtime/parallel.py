"""Running jobs through joblib, on whichever back end the user has configured."""

from typing import Literal

from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel


def streaming(n_jobs: int | None, order: Literal["generator", "generator_unordered"]) -> Parallel:
    """Return a runner that yields results as they come, or at the end if the back end can't."""
    backend, _ = get_active_backend()
    can_stream = backend.supports_return_generator
    return Parallel(n_jobs, return_as=order if can_stream else "list", batch_size=1)
