"""The kit: a program that tests the exporter on a real GPU and saves the results. See docs/real-card.md."""
