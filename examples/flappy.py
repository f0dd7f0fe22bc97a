"""A2C, PPO and DQN in a game that never ends. Any of them takes any of the three actors."""

from keras_marl import MultiAgentTrainer
from keras_marl.algorithms import A2C, DQN, PPO
from keras_marl.models import GRUActor, LSTMActor, MLPActor

for algorithm, steps in [
    (A2C(actor=LSTMActor()), 1_000_000),
    (PPO(actor=MLPActor()), 400_000),
    (DQN(actor=GRUActor(), gamma=0.9), 60_000),
]:
    trainer = MultiAgentTrainer(algorithm, seed=0, normalize_observations=True)
    trainer.fit("flappy_continuous", steps=steps)
    print("Reward per step:", trainer.evaluate("flappy_continuous", episodes=20)["reward"])
