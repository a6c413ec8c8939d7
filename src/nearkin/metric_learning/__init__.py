"""Learned metrics. Each is an *embedding*: a transform of encoded points under which near rows have similar targets.

To add one, write a class that implements `Embedding`, and register it in `EMBEDDINGS`. Saved models contain those keys.
"""

from nearkin.metric_learning.base import Embedding, LearningSettings, Splits
from nearkin.metric_learning.gradient_boosting import BoostedScores
from nearkin.metric_learning.nca import ColumnNCA, SharedNCA

__all__ = ["EMBEDDINGS", "Embedding", "LearningSettings", "Splits"]

EMBEDDINGS: dict[str, type[Embedding]] = {"columns": ColumnNCA, "map": SharedNCA, "boosted": BoostedScores}
