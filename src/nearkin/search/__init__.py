"""Exact nearest-neighbor search.

`Index` validates its input and passes it to an engine that `factory.py` selects from the metric's record in
`metrics.py`. An engine only generates candidates: `distance.py` computes their distances, and `topk.py` selects the
nearest by (distance, row). Engines therefore differ only in speed.
"""

from nearkin.search.index import Index
from nearkin.search.results import Within

__all__ = ["Index", "Within"]
