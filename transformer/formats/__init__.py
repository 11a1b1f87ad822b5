"""File formats. No JAX.

base.py has the shared types, lines.py opens files, and detect.py picks a file's format. Each other module is one
format: it reads the format and, except for TMX and XLIFF, writes it back for `--keep-format`.
"""
