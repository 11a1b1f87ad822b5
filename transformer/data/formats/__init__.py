"""A reader for each format, and the parts that they share."""
