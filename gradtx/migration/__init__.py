"""Carrying a running optimizer's state into another optimizer, format or model."""
