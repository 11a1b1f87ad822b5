"""Settings, loss, optimizer, step and loop."""
