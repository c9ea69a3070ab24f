"""The child that runs the passes of `qualify` on the GPU. It measures, and never judges."""
