"""Which of the libraries' functions exist, and which of them a cell runs."""
