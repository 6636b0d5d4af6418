"""The scheduler, and the step loop that runs its plans. It imports no torch: the model is a `Runner` given to it."""
