id: humanoid-walk
backend: dm_control
pixels: true
frame_skip: 2
resize: [84, 84]
frame_stack: 3
kwargs:
  shadows: false
