"""What every backend promises, as black-box tests."""
