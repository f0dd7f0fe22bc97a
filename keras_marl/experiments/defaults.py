"""What `train` does when it is told nothing. This imports nothing, so `--help` can show it."""

DEFAULT_ENV = "spread"
DEFAULT_ALGORITHM = "maddpg"
DEFAULT_EPISODES = 25_000
DEFAULT_FOLDER = "runs"
SAVE_EVERY = 1000
PATIENCE = 10
