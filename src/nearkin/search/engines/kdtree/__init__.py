"""The engine for low-dimensional rows: a kd-tree with eight children per node."""
