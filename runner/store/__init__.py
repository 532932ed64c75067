"""The run folder. Its files are the whole truth: every verdict can be rebuilt from them alone."""
