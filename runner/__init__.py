"""Qualifies one distributed-training stack against another."""
