"""An outside program as the player of an episode, with every reply recorded token for token."""
