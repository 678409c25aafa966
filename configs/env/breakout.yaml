id: Breakout-v5
backend: envpool
kwargs:
  repeat_action_probability: 0.0 # As in the published scores that these runs are compared with.
