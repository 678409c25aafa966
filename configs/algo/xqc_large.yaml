# @package _global_
# The networks and the updates of XQC's paper, which need a GPU.
algo:
  _target_: asyncrl.XQC
  critic_hidden: [512, 512, 512, 512]
  updates_per_step: 2
  # The presets for a CPU raise these three, to suit their narrow networks.
  lr: 0.0003
  tau: 0.005
  policy_delay: 3
model:
  hidden: [256, 256, 256, 256]
