"""Write edits into the weights, as adapters and checkpoints that load without this library."""
