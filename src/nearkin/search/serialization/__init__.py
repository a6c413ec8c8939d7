"""The index file format, which docs/index-file.md specifies.

`container.py` stores arrays with checksums, and `index_file.py` converts an index to and from those arrays. Trees and
quantized codes are never saved, so no kernel dereferences an unvalidated offset from a file.
"""
