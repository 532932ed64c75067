"""Reads whole weights, gradients and optimizer state from a model, however it is sharded."""
