"""Code that needs torch, which tests/training/test_without_a_gpu.py runs inside a stack."""
