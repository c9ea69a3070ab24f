"""Pure functions that turn the facts, the policy and the time into conditions, states and fixes."""
