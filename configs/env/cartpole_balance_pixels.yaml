id: cartpole-balance
backend: dm_control
pixels: true
frame_skip: 8
resize: [48, 48]
frame_stack: 3
kwargs:
  shadows: false
