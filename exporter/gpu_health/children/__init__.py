"""The child processes, which alone load the driver, and the messages that they exchange with their parent."""
