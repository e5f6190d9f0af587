"""Options, and the networks and policies that use them."""
