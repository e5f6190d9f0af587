"""Between a model and its ``VecEnv``: spaces, masks, checks and true final steps."""
