"""Reads facts from the driver, the kernel, procfs, sysfs and the kubelet. Other packages judge those facts."""
