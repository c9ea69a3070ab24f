"""The alert rules, and the generator of their texts."""
