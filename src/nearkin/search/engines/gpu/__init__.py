"""Exact search on an NVIDIA GPU: an 8-bit filter, then float64 reranking of the candidates that pass it.

    engine.py     splits rows into shards and queries into batches, and merges the results
    pipeline.py   searches one shard for one batch of queries
    quantize.py   scalar quantization of rows and queries
    scan.py       the kernels that compare codes: the sample pass and the filter
    rerank.py     the kernels that compute exact distances and select the nearest candidates
    device.py     device selection and transfers

Nothing else in nearkin imports PyTorch or Triton.
"""
