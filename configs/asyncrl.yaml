# The defaults of the settings are those of their dataclasses: `asyncrl train --cfg` prints them.
defaults:
  - algo: ppo
  - env: null
  - _self_
