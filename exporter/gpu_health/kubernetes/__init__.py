"""The Kubernetes controller. `decision.py` has the rules for a node, and `reconciler.py` carries them out.

The record is the controller's annotation on a node. The limit is the largest number of nodes that may be tainted. The
ledger is a ConfigMap in which a replica claims a place under the limit before it taints a node. A repairer is a
DaemonSet whose pod may repair a node, such as the driver's DaemonSet.
"""
