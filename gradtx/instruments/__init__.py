"""Instruments that report on an optimizer."""
