"""File formats. Each module reads its format, and writes it back for `--keep-format`. No JAX."""
