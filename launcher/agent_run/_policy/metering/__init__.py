"""What a call to a model's provider uses, and what that costs. The proxy feeds these the bytes."""
