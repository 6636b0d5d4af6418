"""The scheduler and the step loop that runs its plans."""
