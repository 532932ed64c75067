"""From evidence to findings to outcomes. Pure, and blind to version numbers until known issues are applied."""
