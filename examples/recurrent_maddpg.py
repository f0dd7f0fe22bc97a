"""R-MADDPG: two agents with few messages learn to reach a goal at the same time."""

from keras_marl import MultiAgentTrainer, envs
from keras_marl.algorithms import MADDPG
from keras_marl.models import LSTMActor, LSTMCritic

env = envs.make("arrival", budget=20)
algorithm = MADDPG(actor=LSTMActor(), critic=LSTMCritic(activation="silu"), update_every=50)
trainer = MultiAgentTrainer(algorithm, seed=0)
trainer.fit(env, steps=400_000)
trainer.evaluate(env)
