"""A3C3: forty cars learn to tell each other who turns, then drive on with a worse channel."""

from keras_marl import MultiAgentTrainer
from keras_marl.algorithms import A3C3
from keras_marl.communication import Channel
from keras_marl.models import MessageHead

trainer = MultiAgentTrainer(A3C3(messages=MessageHead(5), channel=Channel(noise=0.2)), seed=0)
trainer.fit("traffic", steps=100_000)

for loss in (0, 0.5):
    logs = trainer.evaluate("traffic", episodes=32, channel=Channel(noise=0.2, loss=loss))
    print(f"With {loss:.0%} of messages lost: {logs['collisions']:.1f} collisions")
