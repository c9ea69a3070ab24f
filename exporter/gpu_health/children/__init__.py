"""The child processes, and the messages that they exchange with their parent. No other process loads the driver."""
