"""`--keep-format`: a file comes back in its own format.

Text formats are edited, never parsed and written out again, so all that isn't translated stays as it was spelt.
"""
