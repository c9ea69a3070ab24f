"""The kit that tries the exporter on a real card, and brings back what it saw. See docs/real-card.md."""
