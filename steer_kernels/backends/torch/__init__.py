"""The primitives in torch operations, for any device."""
