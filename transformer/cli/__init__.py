"""The command line: the commands and their flags."""
