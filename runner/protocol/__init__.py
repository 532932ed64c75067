"""What the controller and the worker share. It imports only the standard library, and is copied with the worker."""
