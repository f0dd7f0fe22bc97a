"""The sequence buffer and its priorities."""
