"""The algorithms behind `Index`. Each implements `base.Engine`."""
