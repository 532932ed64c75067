"""The side that runs inside a stack.

It is copied into the run folder with logs/ and protocol/, and imported there as `runner_worker.worker`. So every
import of our own modules is relative. Beyond those it imports only the standard library and the libraries under test.
"""
