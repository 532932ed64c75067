"""Reads the tensors that a user's job has saved: safetensors, torch's own files, and ZeRO checkpoints."""
