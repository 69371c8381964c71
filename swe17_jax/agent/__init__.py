"""What the model is asked, and what its answer means."""
