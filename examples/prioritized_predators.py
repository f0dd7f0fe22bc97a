"""Predators with a team critic and prioritized replay, against a prey that learns by DDPG."""

from keras_marl import MultiAgentTrainer
from keras_marl.algorithms import MADDPG
from keras_marl.callbacks import PrioritizedReplay

predators = MADDPG(critic_scope="team", noise="ornstein_uhlenbeck")
trainer = MultiAgentTrainer({"adversary_*": predators, "agent_*": "ddpg"}, seed=0)
trainer.fit("walled_tag", episodes=3000, callbacks=[PrioritizedReplay()])

against_random = MultiAgentTrainer({"adversary_*": trainer.policy(), "agent_*": "random"})
print("Touches of a random prey:", against_random.evaluate("walled_tag")["touches"])
