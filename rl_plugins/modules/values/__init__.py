"""Networks and acting rules of the DQN family."""
