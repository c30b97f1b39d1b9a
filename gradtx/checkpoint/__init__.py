"""Saving, restoring and migrating state."""
