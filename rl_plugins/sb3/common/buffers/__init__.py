"""SB3's buffers, with what recipes need of them."""
