"""What a real card says of our assumptions and of the budget."""
