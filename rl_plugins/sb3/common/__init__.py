"""What the algorithms share. Nothing here knows which algorithm it serves."""
