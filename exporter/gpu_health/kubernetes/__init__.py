"""The Kubernetes controller. `decision.py` has the rules for a node, and `reconciler.py` carries them out."""
