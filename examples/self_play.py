"""One network learns both sides of tic-tac-toe, then meets a random player."""

from pettingzoo.classic import tictactoe_v3

from keras_marl import MultiAgentTrainer
from keras_marl.algorithms import PPO

# The large entropy bonus keeps the games varied; without it they settle on a single draw.
trainer = MultiAgentTrainer(PPO(share_parameters=True, entropy_weight=0.4), seed=0)
trainer.fit(tictactoe_v3.env, steps=400_000, num_envs=32)

match = MultiAgentTrainer({"player_1": "random", "player_2": trainer.policy()})
print("Wins minus losses, moving second:", match.evaluate(tictactoe_v3.env)["return/player_2"])
