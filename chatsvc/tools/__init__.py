"""Tools that a model can call: where they come from, and how their calls are checked, approved and run."""
