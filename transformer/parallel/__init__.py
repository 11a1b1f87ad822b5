"""Devices, hosts and compiled programs."""
