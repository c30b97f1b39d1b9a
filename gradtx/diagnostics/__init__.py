"""Probes of the loss, reports and batch-size rules."""
