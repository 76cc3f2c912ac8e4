"""What follows a run: releases, its outbox, counter-actions, and resuming it."""
