"""What holds experience between the actors and the learner."""
