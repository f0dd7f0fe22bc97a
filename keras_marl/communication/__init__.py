"""The channel through which agents' messages travel."""

from keras_marl.communication.channel import Channel

__all__ = ["Channel"]
