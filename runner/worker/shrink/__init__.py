"""Makes a small config from a model's own, with the same kinds of layer and the same relations between its sizes."""
