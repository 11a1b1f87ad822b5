"""Sets up devices and hosts, and caches the programs that are compiled for them."""
