"""What is measured while a model trains. Probes only read: they must leave the training bitwise unchanged."""
