"""The rules that find noise in a corpus. They are learnt from a `sample` of it, and then applied to chunks of pairs.

Begin at `rules.py`. What needs a model, and the command's files, are in `transformer.cleaning`.
"""
