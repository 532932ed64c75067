"""Writes a verdict out, for people and for programs. It judges nothing."""
