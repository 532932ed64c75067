"""Ways in which people write a training loop. protocol/loops.py names each class.

These modules import only each other and the libraries, since a reproducer takes a copy of them.
"""
