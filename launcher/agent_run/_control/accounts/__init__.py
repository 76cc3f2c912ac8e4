"""Root's verbs over the runs of every account."""
