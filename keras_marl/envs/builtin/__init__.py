"""The built-in envs; `keras_marl.envs.make` creates them by name."""
