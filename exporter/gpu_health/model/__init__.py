"""The immutable values and the catalogues that every layer shares."""
