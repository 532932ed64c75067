"""The side that runs inside a stack.

It is copied into the run folder and imported there as `runner_worker`, so every import of its own modules is
relative. Beyond those it imports only the standard library and the libraries under test.
"""
