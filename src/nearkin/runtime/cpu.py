"""Describe the CPU that kernels are compiled for: Numba's target, plus the features that LLVM does not detect."""

import numpy as np
from numba.core import config
from numba.core.registry import cpu_target


def detect_extra_features() -> list[str]:
    """Return Arm's dot-product feature if NumPy detects it, since LLVM does not. Skip a user-configured target."""
    if config.CPU_NAME is not None or config.CPU_FEATURES is not None:
        return []
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return ["+dotprod"] if "ASIMDDP" in [*extensions.get("baseline", ()), *extensions.get("found", ())] else []


TRIPLE, NAME, _LLVM_FEATURES = cpu_target.target_context.codegen().magic_tuple()
_EXTRA_FEATURES = detect_extra_features()
FEATURES = ",".join(filter(None, [_LLVM_FEATURES, *_EXTRA_FEATURES]))

# LLVM aborts on an instruction that its target lacks. Numba's target is shared with other libraries, so the extra
# features are enabled per function.
FUNCTION_ATTRIBUTES: tuple[str, ...] = (f'"target-features"="{FEATURES}"',) if _EXTRA_FEATURES else ()

# When tuning for a recent x86, LLVM unrolls every loop many times. Kernel loops have low trip counts, so unrolling only
# adds branches and compile time.
if TRIPLE.startswith("x86_64"):
    FUNCTION_ATTRIBUTES += ('"tune-cpu"="x86-64"',)
