"""Upper bounds on margins: each is the distance to an adversarial example."""
