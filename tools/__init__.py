"""What only the developers run: generators, benchmarks and the kit for a real card."""
