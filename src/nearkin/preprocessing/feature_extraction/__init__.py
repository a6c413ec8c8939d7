"""Feature extraction for cells that hold many numbers or words: texts, embeddings and sparse rows.

    a text --count_terms--> features --FeatureWeights--> weighted features --projection.py--> a few coordinates
                                                                           --Vocabulary--> sparse coordinates

Features are the rows of a float32 CSR matrix. Unlike BLAS, its products sum each row separately and in order, so a
row's coordinates do not depend on its batch. SciPy is slow to import, so `scipy.sparse` is loaded on first use.
"""
