"""Repairs a node that the hooks have drained, by a GPU reset or a reboot. The setting `repair` turns this on."""
