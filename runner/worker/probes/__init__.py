"""What is measured while a model trains. Every subclass of `base.Probe` in this folder runs in every cell.

Probes only read. They must leave the training bitwise unchanged.
"""
