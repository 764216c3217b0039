"""Where work runs: torch devices, their precision and memory, and parallel jobs."""

import logging
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, TypeAlias, TypeVar

import torch
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel

from modal_bemps.runtime.arguments import count_from_environment
from modal_bemps.runtime.loops import BLOCK

logger = logging.getLogger(__name__)

Device: TypeAlias = str | torch.device
T = TypeVar("T")


def resolve_device(device: Device) -> torch.device:
    """Return the device that ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"`` means here."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and _has_kernels() else "cpu"
    kind, colon, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={str(device)!r}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA GPUs. Use device='auto' or 'cpu', or install a "
            "CUDA build of torch on a machine with a GPU."
        )
    return torch.device("cuda", int(index or torch.cuda.current_device()))


def _has_kernels() -> bool:
    """Tell whether this build of torch can run on the GPU. It also sees GPUs that it can't."""
    capability = torch.cuda.get_device_capability()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:
        return True
    for kind, major, minor in builds:
        # Machine code runs within its major version, and intermediate code on any later one.
        is_compatible = kind == "compute" or int(major) == capability[0]
        if is_compatible and (int(major), int(minor)) <= capability:
            return True
    return False


def streaming(n_jobs: int | None, order: Literal["generator", "generator_unordered"]) -> Parallel:
    """Return a runner that yields results as they come, or at the end if the back end can't."""
    backend, _ = get_active_backend()
    can_stream = backend.supports_return_generator
    return Parallel(n_jobs, return_as=order if can_stream else "list", batch_size=1)


def use_own_gpu() -> None:
    """In one of joblib's numbered worker processes, make ``"auto"`` mean a GPU of its own."""
    number = re.search(r"-(\d+)$", multiprocessing.current_process().name)
    if not number:
        return
    n_gpus = torch.cuda.device_count()
    if n_gpus > 1:
        torch.cuda.set_device(int(number[1]) % n_gpus)


def batch_tokens(device: torch.device) -> int:
    """Return the most tokens in one inference batch."""
    default = 4096 if device.type == "cpu" else 65_536
    return count_from_environment("MODAL_BEMPS_BATCH_TOKENS") or default


def block_size(device: torch.device) -> int:
    """Return the numbers per block: small for a CPU's cache, and large on a GPU."""
    return BLOCK if device.type == "cpu" else 32 * BLOCK


def has_free_memory(device: torch.device, n_bytes: int) -> bool:
    """Tell whether ``n_bytes`` more would leave half of a GPU's memory free for working."""
    if device.type == "cpu":
        return True
    free, total = torch.cuda.mem_get_info(device)
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + reusable - n_bytes > total / 2


def offload_to_cpu(module: torch.nn.Module, device: torch.device) -> None:
    """Move an idle module to the CPU if its GPU is short of memory."""
    if not has_free_memory(device, 0):
        module.cpu()


def uses_bf16(device: torch.device) -> bool:
    """Tell whether encoders run in bf16 there. Older CPUs and GPUs only emulate it, slowly."""
    precision = os.environ.get("MODAL_BEMPS_PRECISION") or "auto"
    if precision not in ("auto", "float32"):
        raise ValueError(f"MODAL_BEMPS_PRECISION must be 'auto' or 'float32', got {precision!r}.")
    if precision == "float32":
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Every CPU with AMX has these instructions too.
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    """Return the context that encoder layers run in."""
    # Cached bf16 weights last until the outermost autocast ends, so training would not move them.
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


@contextmanager
def without_callers_modes() -> Iterator[None]:
    """Leave the caller's autocast and inference mode: we need gradients and our own precision."""
    with torch.inference_mode(False), ExitStack() as modes:
        # Only where needed: any open block keeps the weights that a member's own one caches.
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


def retry_on_oom(work: Callable[[int], T], size: int) -> T:
    """Return ``work(size)``, halving the batch size after each out-of-memory error."""
    while True:
        try:
            return work(size)
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        # Outside the handler, whose traceback keeps the failed batch's tensors alive.
        size //= 2
        torch.cuda.empty_cache()
        logger.warning("Out of GPU memory: trying again with batches half the size.")
