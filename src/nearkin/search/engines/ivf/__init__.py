"""Approximate search at a target recall, by inverted lists (IVF) and NN-descent.

As in faiss, `nlist` is the number of inverted lists, and `nprobe` is the number that one query scans.
`inverted_lists.py` builds and ranks the lists, `recall.py` chooses `nprobe`, and `engine.py` runs the search.
`nn_descent.py` builds the k-NN graph of the indexed rows.
"""
