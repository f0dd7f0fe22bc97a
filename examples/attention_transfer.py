"""An attention team grows from three agents to five, then plays at a size that it never met."""

from keras_marl import MultiAgentTrainer, envs
from keras_marl.algorithms import PPO
from keras_marl.callbacks import Curriculum
from keras_marl.models import AttentionActor

trainer = MultiAgentTrainer(PPO(actor=AttentionActor(units=32, rounds=2)), seed=0)
grow = Curriculum([envs.make("coverage", N=5)], threshold=0.9)
trainer.fit(envs.make("coverage", N=3), steps=2_000_000, callbacks=[grow])
print("Success of six agents:", trainer.evaluate(envs.make("coverage", N=6))["success"])
