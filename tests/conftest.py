import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """Return the directory of public data sets, which are not part of the repository."""
    directory = os.environ.get("NEARKIN_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("NEARKIN_DATA is not set to a directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def _log_compilation_notice_early():
    """Log the once-per-process notice now, so that it is not captured by the first test that compiles a kernel."""
    from nearkin.runtime.kernel_cache import log_compilation_notice

    log_compilation_notice()
