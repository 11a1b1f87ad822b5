"""File formats. No JAX.

detect.py picks a file's format, base.py has the shared types, and lines.py opens files. paths.py lists a folder's
files, and shards.py reads many as one. names.py, columns.py, grid.py and prompts.py find the texts in a table.
writers.py and corpus_writer.py write a new one. Each other module is one format, or a part of one: it reads
the format and, except for TMX and XLIFF, writes it back.
"""
