"""What runs beside the driver, in processes of its own. JSON lines out; nothing heavy is imported."""
