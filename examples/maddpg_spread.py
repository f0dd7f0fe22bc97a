"""MADDPG: three agents learn to cover three landmarks."""

from keras_marl import MultiAgentTrainer, envs
from keras_marl.algorithms import MADDPG
from keras_marl.callbacks import TensorBoard, WeightSaver

env = envs.make("spread", continuous_actions=True)
trainer = MultiAgentTrainer(MADDPG(), seed=0)
trainer.fit(env, episodes=25_000, callbacks=[TensorBoard("logs"), WeightSaver("weights", 1000)])

trainer.evaluate(env)
MultiAgentTrainer("random").evaluate(env)
