"""Pure functions from facts, policy and time to what they mean."""
