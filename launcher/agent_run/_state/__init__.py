"""The state directory and every stored format. `Store` opens it and hands out its parts."""
