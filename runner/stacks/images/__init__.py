"""Container images: pinned by digest, converted, built from a lock, and run."""
