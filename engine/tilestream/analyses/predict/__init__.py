"""`predict` embeds new slides as a saved model's were, and applies that model to them."""
