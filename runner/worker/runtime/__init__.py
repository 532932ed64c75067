"""Starting, watching and ending ranks. Nothing here imports torch until a rank or a warm parent asks."""
