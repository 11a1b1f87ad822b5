"""`transformer clean`: its files, its report, and the rule that needs a model. The others are in `data/cleaning/`."""
