"""One step of training: the loss, the optimizer, and the state on the devices that it moves."""
