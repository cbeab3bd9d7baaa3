"""The training loop around any learner."""
