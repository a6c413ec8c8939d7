"""The scan engine, for many columns: a filter on 8-bit codes discards most rows, and the rest are reranked exactly.

    rows --(projection.py)--> points --(partitions.py)--> residuals from a nearby center --(quantizer.py)--> codes

`engine.py` batches the queries, and `filter.py` builds the codes. `kernels.py` scans them block by block, with
`scoring.py` as its inner loop. `bounds.py` converts a score to bounds on a distance, and `rerank.py` computes the exact
distances of the remaining candidates. docs/proofs.md derives the bounds.
"""
