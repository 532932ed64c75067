"""A run's life: finds the tasks that are pending, packs them into jobs, and follows those until none is left."""
