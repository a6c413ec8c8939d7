"""Exempt nearkin and Numba from `-X lazy_imports=all`, which exists from Python 3.15.

Numba registers its types by importing modules that it never refers to again, and it reads a kernel's globals from
`__globals__`, where a lazy import is a proxy. nearkin defers its own slow imports explicitly.
"""

import sys
from typing import Any

EAGER_PACKAGES = ("nearkin", "numba", "llvmlite")


def install_import_filter() -> None:
    """Make the imports within EAGER_PACKAGES eager. An existing filter still applies to other modules."""
    if sys.version_info >= (3, 15) and sys.get_lazy_imports() == "all":
        previous_filter = sys.get_lazy_imports_filter()

        def is_lazy(importer: str | None, *arguments: Any) -> bool:
            is_exempt = (importer or "").partition(".")[0] in EAGER_PACKAGES
            return not is_exempt and (previous_filter is None or previous_filter(importer, *arguments))

        sys.set_lazy_imports_filter(is_lazy)
