"""The child process that runs the passes (the tests) of `qualify` on a GPU. It measures, and its parent judges."""
