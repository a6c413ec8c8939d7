"""Select the device, and copy arrays to and from it."""

from threading import Lock

import numpy as np
import torch
import triton

from nearkin.search.results import Matrix

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)

# Triton loads a kernel at its first launch, which is not thread-safe. Launches only enqueue work.
LAUNCH_LOCK = Lock()


def find_device() -> torch.device:
    """Return PyTorch's current CUDA device, or the CPU under Triton's interpreter."""
    if IS_INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available() or torch.version.hip:
        raise ValueError(
            'engine="gpu" needs an NVIDIA GPU, and PyTorch sees none. Install its driver and a CUDA build of PyTorch, '
            'or use engine="auto"'
        )
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        raise ValueError(f'engine="gpu" needs compute capability 8.0 or later; got {capability}. Use engine="auto"')
    return torch.device("cuda", torch.cuda.current_device())


def get_free_bytes(device: torch.device) -> float:
    """Return the free memory of `device`, including what PyTorch's allocator has cached."""
    if IS_INTERPRETED:
        return np.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def get_multiprocessor_count(device: torch.device) -> int:
    return 1 if IS_INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count


def upload_array(array: Matrix, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.require(array, None, ["C", "A", "W"])).to(device)


def download_tensor(tensor: torch.Tensor) -> Matrix:
    """Wait for the current stream, and return `tensor` as an array."""
    host_tensor = tensor.to("cpu", non_blocking=True)  # A non-blocking copy gets cached, page-locked memory.
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()
    return host_tensor.numpy()
