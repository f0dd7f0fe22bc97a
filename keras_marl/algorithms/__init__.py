"""The algorithms: three families, and the named ones as presets of them."""

from keras_marl.algorithms.actor_critic import A2C, A3C3, MAPPO, PPO
from keras_marl.algorithms.deterministic import DDPG, MADDPG, MATD3
from keras_marl.algorithms.value import DQN, QMIX, VDN

__all__ = ["A2C", "A3C3", "DDPG", "DQN", "MADDPG", "MAPPO", "MATD3", "PPO", "QMIX", "VDN"]
