"""A matrix product for Hopper whose tiles pass through an elementwise function before they leave the registers."""
