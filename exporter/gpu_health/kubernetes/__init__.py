"""The Kubernetes controller. `decision.py` has the rules for a node, and `keeper.py` carries them out."""
