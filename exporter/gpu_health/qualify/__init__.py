"""The logic of `qualify`: which GPUs it may take, and watching over them while they are tested."""
