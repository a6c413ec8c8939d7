"""Write, read and migrate model files."""
