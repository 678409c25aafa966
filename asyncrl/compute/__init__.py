"""How tensors are computed: on which device, in which precision, and whether compiled."""
