# @package _global_
algo:
  _target_: asyncrl.PPO
model:
  critic_keys: [observation, state]
