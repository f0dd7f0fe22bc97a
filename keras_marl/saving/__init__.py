"""Stored files: atomic writes, weight files and export."""
