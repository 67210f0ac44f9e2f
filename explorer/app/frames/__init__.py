"""What travels to the browser."""
