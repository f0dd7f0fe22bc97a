"""Statistics and figures. They take arrays, and know nothing of run folders."""
