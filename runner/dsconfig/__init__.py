"""The user's own DeepSpeed configs: read as people save them, checked, and laid under each cell."""
