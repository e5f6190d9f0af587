"""What every recipe builds on: settings, the update, and the networks that read an observation."""
