"""Faster implementations of the model's operations, chosen from a description of the hardware.

A backend holds one implementation of each operation. backend.py has the default one, and selection.py picks one.
"""
