"""The machinery behind `MultiAgentTrainer`: teams, iterations, epochs and evaluation."""
