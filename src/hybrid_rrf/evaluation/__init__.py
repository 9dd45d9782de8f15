"""Measure each leg and the fusion by query type, and tune on the stored results."""
